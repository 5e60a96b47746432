package conformance

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"testing"
	"time"
)

type testCase struct {
	name   string
	queues int
	run    func(*trial)
}

// twoGroupsCase alone gets a second group, which on RabbitMQ doubles the queues.
const twoGroupsCase = "EachGroupStartsAtTheOldest"

// casesFor lists the cases that run side by side.
func casesFor(h Harness) []testCase {
	cases := []testCase{
		{"MessagesArriveAsSent", 2, messagesArriveAsSent},
		{twoGroupsCase, 4, eachGroupStartsAtTheOldest},
		{"KeysRunInParallel", 2, keysRunInParallel},
		{"KeylessMessagesKeepOrder", 4, keylessMessagesKeepOrder},
		{"OneQueueGivesOneOrder", 2, oneQueueGivesOneOrder},
		{"LatestOnlyEndsOnTheNewest", 2, latestOnlyEndsOnTheNewest},

		{"FailuresAreRetriedInPlace", 2, failuresAreRetriedInPlace},
		{"StuckKeyHoldsOnlyItself", 1, stuckKeyHoldsOnlyItself},
		{"StuckQueueIsBounded", 2, stuckQueueIsBounded},
		{"StuckKeyOutgrowsTheBuffer", 1, stuckKeyOutgrowsTheBuffer},

		{"KeyGoesOnAfterDeadLetter", 1, keyGoesOnAfterDeadLetter},
		{"OnlyPermanentErrorsAreDeadLettered", 1, onlyPermanentErrorsAreDeadLettered},
		{"PermanentErrorWaitsWithNoDeadLetter", 1, permanentErrorWaitsWithNoDeadLetter},
		{"RetryAfterUsesNoAttempt", 1, retryAfterUsesNoAttempt},

		{"LimiterHoldsMessagesBack", 2, limiterHoldsMessagesBack},
		{"PauseOfEverything", 2, pauseOfEverything},
		{"PauseOfOneQueue", 2, pauseOfOneQueue},
		{"LagFailingAndSkip", 1, lagFailingAndSkip},
		{"DrainingComesBeforeCancelling", 1, drainingComesBeforeCancelling},
		{"KeylessUnordered", 2, keylessUnordered},
		{"Health", 1, health},

		{"BatchesHoldManyKeysInOrder", 2, batchesHoldManyKeysInOrder},
		{"BatchErrorSettlesWhatCameBefore", 2, batchErrorSettlesWhatCameBefore},
		{"BatchLosesOnlyItsCulprit", 1, batchLosesOnlyItsCulprit},
		{"BatchIsRetriedWholeAfterRetryAfter", 1, batchIsRetriedWholeAfterRetryAfter},
		{"BatchesInLatestOnlyMode", 2, inBatches(latestOnlyEndsOnTheNewest)},
		{"BatchesPassAStuckKey", 1, inBatches(stuckKeyOutgrowsTheBuffer)},
		{"BatchesThroughRebalances", 4, inBatches(rebalancesWithFullBuffer)},
		{"BatchesThroughACrash", 2, inBatches(crashNeverSkips)},

		{"StopWaitsForSlowHandler", 1, stopWaitsForSlowHandler},
		{"DrainTimeoutCancelsHandler", 1, drainTimeoutCancelsHandler},
		{"RebalancesWithFullBuffer", 4, rebalancesWithFullBuffer},
		{"StopsBetweenFetchAndDispatch", 2, stopsBetweenFetchAndDispatch},

		{"QueueLostAndRegained", 2, queueLostAndRegained},
		{"FormerOwnerFinishesLate", 1, formerOwnerFinishesLate},
		{"CrashNeverSkips", 2, crashNeverSkips},
		{"Outage", 2, outage},
	}
	if !h.SourceOnly {
		cases = append(cases, []testCase{
			{"SendsKeepOrderThroughFaults", 1, sendsKeepOrderThroughFaults},
			{"NothingFollowsAFailedSend", 1, nothingFollowsAFailedSend},
			{"CallsHonourTheirContext", 1, callsHonourTheirContext},
			{"SinkReportsMissingTopic", 1, sinkReportsMissingTopic},
			{"RedriveGivesTheMessageAsItWas", 2, redriveGivesTheMessageAsItWas},
			{"DeadLetterDoesNotLoop", 1, deadLetterDoesNotLoop},
		}...)
	}
	if !h.SourceOnly && h.Spoil != nil {
		cases = append(cases, testCase{"NothingFollowsARefusedRequest", 1, nothingFollowsARefusedRequest})
	}
	cases = append(cases, growthCases(h)...)
	if !h.DeclaresTopics {
		cases = append(cases, testCase{"SourceReportsMissingTopic", 1, sourceReportsMissingTopic})
	}
	return cases
}

// Run runs every case that applies to the harness as a subtest, each on a topic of its own. Cases mostly wait, so they
// all run at once, whatever -parallel says, and the whole takes little longer than Harness.Outage. Every case also
// checks that closing leaves no goroutine behind.
func Run(t *testing.T, h Harness) {
	t.Helper()
	if h.CreateTopic == nil || h.NewSink == nil || h.NewSource == nil {
		t.Fatal("conformance: the Harness needs CreateTopic, NewSink and NewSource")
	}
	subtest := func(c testCase) {
		t.Run(c.name, func(t *testing.T) {
			if log, err := runCase(t.Context(), h, c); err != nil {
				t.Errorf("%v\n\nThe end of the log:\n%s", err, log)
			}
		})
	}
	var running sync.WaitGroup
	for _, c := range casesFor(h) {
		running.Go(func() { subtest(c) })
	}
	running.Wait()
	if h.Restart != nil {
		subtest(testCase{"BrokerRestart", 2, brokerRestart})
	}
}

func runCase(ctx context.Context, h Harness, c testCase) (log string, err error) {
	h.Session = cmp.Or(h.Session, 6*time.Second)
	h.Outage = cmp.Or(h.Outage, 65*time.Second)
	h.Patience = cmp.Or(h.Patience, 2*time.Minute)
	log, errs := try(ctx, h, c)
	if h.LosesLastAcks && len(errs) == 1 && errors.Is(errs[0], errRepeats) {
		log, errs = try(ctx, h, c)
	}
	return log, errors.Join(errs...)
}
