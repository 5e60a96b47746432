package itest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"regexp"
	"time"
)

// Credentials are the one account of a broker that asks for them. Both fields
// are written into configuration files of several syntaxes, so they may hold
// only ASCII letters, digits and the characters _ . @ -
type Credentials struct {
	User, Password string
}

var plainWord = regexp.MustCompile(`^[\w.@-]+$`)

func (c Credentials) set() bool { return c != Credentials{} }

func (c Credentials) validate() error {
	if c.set() && (!plainWord.MatchString(c.User) || !plainWord.MatchString(c.Password)) {
		return errors.New("config field Credentials needs a User and a Password, made of ASCII letters, digits and _ . @ -")
	}
	return nil
}

// certificates are a new authority and the server certificate that it signed.
// The zero value stands for no TLS.
type certificates struct {
	roots *x509.CertPool
	files map[string]string
}

const (
	authorityFile = "ca.pem"
	certFile      = "cert.pem"
	keyFile       = "key.pem"
	keyStoreFile  = "keystore.pem" // the key, then the certificate
)

func newCertificates(enabled bool) (certificates, error) {
	if !enabled {
		return certificates{}, nil
	}
	authority, authorityKey, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "itest authority"},
		IsCA:    true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign,
	}, nil, nil)
	if err != nil {
		return certificates{}, err
	}
	server, serverKey, err := issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: "localhost"},
		DNSNames:    []string{"localhost"},
		IPAddresses: []net.IP{loopback.AsSlice()},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, authority, authorityKey)
	if err != nil {
		return certificates{}, err
	}
	keyBytes, err := x509.MarshalPKCS8PrivateKey(serverKey)
	if err != nil {
		return certificates{}, err
	}
	encode := func(kind string, der []byte) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
	}
	key, cert := encode("PRIVATE KEY", keyBytes), encode("CERTIFICATE", server.Raw)
	roots := x509.NewCertPool()
	roots.AddCert(authority)
	return certificates{roots: roots, files: map[string]string{
		authorityFile: encode("CERTIFICATE", authority.Raw),
		certFile:      cert,
		keyFile:       key,
		keyStoreFile:  key + cert,
	}}, nil
}

// issue signs template for a new key. With no parent, it signs itself.
func issue(template, parent *x509.Certificate, parentKey *ecdsa.PrivateKey) (*x509.Certificate, *ecdsa.PrivateKey, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	if parent == nil {
		parent, parentKey = template, key
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(0, 1, 0)
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), parentKey)
	if err != nil {
		return nil, nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return cert, key, err
}

func (c certificates) clientConfig() *tls.Config {
	if c.roots == nil {
		return nil
	}
	return &tls.Config{RootCAs: c.roots, ServerName: loopback.String(), MinVersion: tls.VersionTLS12}
}
