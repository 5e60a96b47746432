//go:build unix

package measure

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"syscall"
	"time"
)

// Usage is what the whole process used while a function ran.
type Usage struct {
	// PeakBytes is the most memory that Go held from the system, garbage and stacks included.
	PeakBytes uint64
	// StartBytes is what it held before.
	StartBytes uint64
	CPU        time.Duration
}

// Using gives unused memory back to the system, and then runs f.
func Using(f func()) Usage {
	runtime.GC() // It takes two collections to empty a sync.Pool.
	debug.FreeOSMemory()
	start := heldBytes()
	done, result := make(chan struct{}), make(chan uint64, 1)
	go func() {
		peak := start
		for tick, running := time.Tick(20*time.Millisecond), true; running; {
			select {
			case <-tick:
			case <-done:
				running = false
			}
			peak = max(peak, heldBytes())
		}
		result <- peak
	}()
	before := CPUTime()
	func() {
		defer close(done) // f may end its goroutine, as b.Fatal does.
		f()
	}()
	return Usage{PeakBytes: <-result, StartBytes: start, CPU: CPUTime() - before}
}

func heldBytes() uint64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64()
}

// CPUTime returns how much processor time the process has used.
func CPUTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for a bad argument.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
