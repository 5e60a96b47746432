package kafka_test

import (
	"crypto/tls"
	"fmt"
	"log"
	"os"

	"github.com/segmentio/kafka-go/sasl/plain"

	"github.com/evenkeel/evenkeel/adapters/kafka"
)

func ExampleNewSource() {
	source, err := kafka.NewSource(kafka.SourceConfig{
		Brokers: []string{"localhost:9093"},
		Group:   "shop",
		Topics:  []string{"orders"},
		TLS:     &tls.Config{},
		SASL:    plain.Mechanism{Username: "shop", Password: os.Getenv("KAFKA_PASSWORD")},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(source.Close()) // nothing has connected yet
	// Output: <nil>
}
