package codec

import (
	"maps"

	amqp "github.com/rabbitmq/amqp091-go"
)

// headerMoved is a table of what a copy cannot carry in its usual place.
const headerMoved = "evenkeel-moved"

// Copy returns what to publish, through the default exchange, to move a delivery to the back of its queue.
func Copy(d *amqp.Delivery) amqp.Publishing {
	// UserId is left out, since the broker refuses another user's. It would route by CC.
	moved := amqp.Table{"v": int32(1), "exchange": d.Exchange, "routing-key": d.RoutingKey}
	headers := amqp.Table{}
	maps.Copy(headers, d.Headers)
	if cc, ok := headers["CC"]; ok {
		moved["cc"] = cc
	}
	for _, name := range []string{"CC", "BCC", headerReturns, headerAcquired} {
		delete(headers, name)
	}
	headers[headerMoved] = moved
	return amqp.Publishing{
		Headers: headers, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, DeliveryMode: d.DeliveryMode,
		Priority: d.Priority, CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, Expiration: d.Expiration,
		MessageId: d.MessageId, Timestamp: d.Timestamp, Type: d.Type, AppId: d.AppId, Body: d.Body,
	}
}

// Restore makes the delivery of a [Copy] look like a redelivery of the original.
func Restore(d *amqp.Delivery) {
	moved, ok := d.Headers[headerMoved].(amqp.Table)
	if !ok || moved["v"] != int32(1) || d.Exchange != "" {
		return
	}
	delete(d.Headers, headerMoved)
	d.Exchange, _ = moved["exchange"].(string)
	d.RoutingKey, _ = moved["routing-key"].(string)
	if cc, ok := moved["cc"]; ok {
		d.Headers["CC"] = cc
	}
	d.Redelivered = true
}
