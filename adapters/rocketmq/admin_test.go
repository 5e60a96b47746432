package rocketmq

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/evenkeel/evenkeel/internal/remoting"
)

// A name server keeps the route of a deleted topic if a report was under way, and can miss a change for good.
func TestCreateTopicBelievesTheBrokerOverTheNameServer(t *testing.T) {
	for name, c := range map[string]struct {
		routed, held, missedReports int // queues by the name server and on the broker
		refusal                     string
	}{
		"a route of a deleted topic":           {routed: 4},
		"a route that misses the first report": {routed: 2, missedReports: 1},
		"a topic with no route":                {held: 2, refusal: "has 2 queues, not 4"},
		"a topic that has grown":               {routed: 4, held: 8, refusal: "has 8 queues, not 4"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, settings, want := newFakeServer(t, 0), "", cmp.Or(c.held, 4)
				s.override(func(request *remoting.Command) *remoting.Command {
					switch {
					case request.Code == fakeRoute && c.routed == 0:
						return &remoting.Command{Code: remoting.TopicNotExist}
					case request.Code == fakeRoute:
						return fakeRouteOf(fakeBroker, 6, c.routed, c.routed)
					case request.Code == fakeAllTopics && c.held > 0:
						return fakeBody(`{"topicConfigTable":{%q:{"writeQueueNums":%d}}}`, fakeTopic, c.held)
					case request.Code == fakeAllTopics:
						return fakeBody(`{"topicConfigTable":{}}`)
					case request.Code == fakeCreateTopic && fmt.Sprint(request.Fields) != settings: // only a change is reported
						settings = fmt.Sprint(request.Fields)
						c.held, _ = strconv.Atoi(request.Fields["writeQueueNums"])
						if c.missedReports--; c.missedReports < 0 {
							c.routed = c.held
						}
					}
					return nil
				})
				admin, err := NewAdmin(AdminConfig{NameServers: []string{fakeNameServer}, Client: ClientConfig{Dial: s.dial}})
				if err != nil {
					t.Fatal(err)
				}
				defer admin.Close()
				if err := admin.CreateTopic(t.Context(), fakeTopic, Layout{"a": 4}); c.refusal != "" {
					wantErrorText(t, err, c.refusal)
				} else if err != nil || !strings.Contains(settings, "SINGLE_TAG") {
					t.Errorf("got %v, and the settings %q", err, settings)
				}
				if c.held != want {
					t.Errorf("the broker has %d queues, want %d", c.held, want)
				}
			})
		})
	}
}
