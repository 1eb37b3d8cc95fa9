"""A producer dies of KeyError in `parse_row`. Its consumer then dies of EOFError, as its victim."""

import multiprocessing
import sys
import time


def parse_row(number):
    row = {"text": "lorem"} if number != 100 else {}
    return row["text"]


def produce(pipe):
    for number in range(200):
        time.sleep(0.02)
        pipe.send(parse_row(number))


def consume(pipe):
    for _ in range(200):
        pipe.recv()


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    consumer = context.Process(target=consume, args=(reader,))
    producer = context.Process(target=produce, args=(writer,))
    consumer.start()
    producer.start()
    writer.close()
    consumer.join()
    producer.join()
    sys.exit(consumer.exitcode)
