package remoting

import (
	"errors"
	"fmt"
	"strings"
)

// Reply codes that callers tell apart.
const (
	SystemError         = 1
	SystemBusy          = 2
	NotSupported        = 3
	FlushDiskTimeout    = 10
	ReplicaNotAvailable = 11
	FlushReplicaTimeout = 12
	MessageIllegal      = 13
	ServiceNotAvailable = 14
	VersionNotSupported = 15
	NoPermission        = 16
	TopicNotExist       = 17
	BadFilter           = 23
	InvalidParameter    = 29
)

// RefusalError is a reply that reports a failure.
type RefusalError struct {
	Addr   string
	Code   int
	Remark string
}

func (e *RefusalError) Error() string {
	remark, _, _ := strings.Cut(e.Remark, "\n") // the second line is a link to a FAQ
	// "Forbidden" is said of a broker or topic that is closed to everybody.
	if Denied(e) && !strings.Contains(remark, "forbidden") {
		remark += " (check Client.Credentials, and their rights)"
	}
	return fmt.Sprintf("%s answered code %d: %s", e.Addr, e.Code, remark)
}

// Refused reports whether err is a refusal with this code.
func Refused(err error, code int) bool { return RefusedWith(err, code, "") }

// RefusedWith reports whether err is a refusal with this code, whose remark holds the text. Brokers give many causes
// one code.
func RefusedWith(err error, code int, text string) bool {
	refusal, ok := errors.AsType[*RefusalError](err)
	return ok && refusal.Code == code && strings.Contains(refusal.Remark, text)
}

// Denied reports whether err says that the server does not accept our credentials.
func Denied(err error) bool {
	// The first generation of ACL has no code of its own.
	return Refused(err, NoPermission) || RefusedWith(err, SystemError, "AclException")
}
