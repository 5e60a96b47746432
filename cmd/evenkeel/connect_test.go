package main

import (
	"crypto/x509"
	"encoding/pem"
	"net/http/httptest"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"
	"golang.org/x/text/encoding/unicode"
)

// PowerShell writes UTF-16 when it redirects a tool's output, and editors add marks and blank lines.
func TestCredentialFilesAsPeopleSaveThem(t *testing.T) {
	server := httptest.NewTLSServer(nil) // for its certificate
	server.Close()
	pair := server.TLS.Certificates[0]
	key, err := x509.MarshalPKCS8PrivateKey(pair.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	text := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]})) +
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	if err != nil {
		t.Fatal(err)
	}

	cluster := kfake.MustCluster(kfake.NumBrokers(1), kfake.TLS(server.TLS), kfake.EnableSASL(), kfake.Superuser("PLAIN", "u", "two words"))
	defer cluster.Close()
	line := func(pemText, password string) string {
		file := tempFile(t, "both.pem", pemText)
		return "group --sasl plain --user u --brokers " + cluster.ListenAddrs()[0] + " --tls-ca " + file + " --tls-cert " + file +
			" --password-file " + tempFile(t, "password", password)
	}
	wantText(t, succeed(t, line("\uFEFF"+text, "two words\r\n  \r\n")), "no group")
	wantText(t, succeed(t, line(utf16, "two words")), "no group")
	refuse(t, line(text, "two words \n"), "the password starts or ends with a space")
}
