// Package driver is the contract between package orderly and a broker's adapter. Programs that only send and consume do
// not need it.
//
// An adapter implements [Source] and [Sink], and passes itest/conformance. It translates and nothing more: orderly
// schedules, batches, retries and decides what to save.
package driver
