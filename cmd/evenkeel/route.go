package main

import (
	"encoding/hex"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/evenkeel/evenkeel/core/route"
)

const routeUsage = `Shows the queue, or partition, to which each selector of core/route sends a key.

Usage: evenkeel route KEY... [flags]

A key is taken exactly as typed. Put -- before one that starts with a dash.
`

var selectors = []struct {
	name, agreesWith string
	selector         route.Selector
}{
	{"Murmur2", "Kafka's Java producer, franz-go, kafka-go's Murmur2Balancer", route.Murmur2},
	{"KafkaGoFNV", "kafka-go's Hash", route.KafkaGoFNV},
	{"CRC32", "librdkafka's consistent, kafka-go's CRC32Balancer", route.CRC32},
	{"JavaHash", "RocketMQ's Java SelectMessageQueueByHash", route.JavaHash},
	{"RocketMQGoFNV", "rocketmq-client-go's hash selector", route.RocketMQGoFNV},
	{"Jump", "jump consistent hash, which moves few keys when a topic grows", route.Jump},
	{"Modulo", "a decimal key mod the number of queues", route.Modulo},
	{"Single", "always the first queue", route.Single},
}

type routeReport struct {
	Queues int         `json:"queues"`
	Keys   []keyRoutes `json:"keys"`
}

type keyRoutes struct {
	Key string `json:"key"`
	// Selectors holds the queue by selector, or nil where one cannot route the key.
	Selectors map[string]*int `json:"selectors"`
}

func runRoute(args []string, p process) error {
	f := newFlagSet("route", routeUsage)
	var r routeReport
	f.IntVar(&r.Queues, "queues", 12, "`number` of queues or partitions in the topic")
	f.alias("partitions", "queues")
	isHex := f.Bool("hex", false, "the keys are bytes in hexadecimal")
	f.section("Flags", "queues", "hex", "json")
	keys, err := f.parse(args, p.stdout)
	if err != nil {
		return err
	}
	if len(keys) == 0 {
		return usagef(`give a key, as in "evenkeel route order-42 --queues 12"`)
	}
	if err := inRange("queues", r.Queues, 1, math.MaxInt32); err != nil {
		return err
	}
	for _, typed := range keys {
		key := []byte(typed)
		if *isHex {
			if key, err = hex.DecodeString(strings.TrimPrefix(strings.Join(strings.Fields(strings.ToLower(typed)), ""), "0x")); err != nil {
				return usagef("%q is not bytes in hexadecimal, two digits for each", typed)
			}
		}
		routes := keyRoutes{typed, map[string]*int{}}
		for _, s := range selectors {
			routes.Selectors[s.name] = nil
			if queue, err := s.selector.Select(key, r.Queues); err == nil {
				routes.Selectors[s.name] = &queue
			}
		}
		r.Keys = append(r.Keys, routes)
	}
	if f.json {
		return printJSON(p.stdout, r)
	}
	rows := [][]string{{"SELECTOR"}}
	for _, k := range r.Keys {
		rows[0] = append(rows[0], strconv.Quote(k.Key))
	}
	rows[0] = append(rows[0], "AGREES WITH")
	for _, s := range selectors {
		row := []string{s.name}
		for _, k := range r.Keys {
			cell := "refused"
			if queue := k.Selectors[s.name]; queue != nil {
				cell = strconv.Itoa(*queue)
			}
			row = append(row, cell)
		}
		rows = append(rows, append(row, s.agreesWith))
	}
	fmt.Fprintf(p.stdout, "With %s, counted from 0 (--queues sets the number):\n\n", counted(r.Queues, "queue"))
	printTable(p.stdout, rows)
	return nil
}
