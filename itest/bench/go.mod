module github.com/evenkeel/evenkeel/itest/bench

go 1.26.0

replace github.com/evenkeel/evenkeel => ../..
