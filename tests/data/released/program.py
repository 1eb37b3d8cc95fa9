"""Uses each documented argument of the calls written in C, whose signatures cannot be inspected."""

import profd

style = {"domain": "llm", "category": "mine", "color": "green", "args": {"user": 7}}

profd.step(samples=32, tokens=4096, flops=2.5e12)
with profd.op("op", domain="llm", color="green", args={"user": 7}, flow_out=1):
    pass
profd.push_range("pushed", **style, flow_in=1, flow_out=2, traceback=True, gpu=False)
profd.pop_range()
profd.end_range(profd.start_range("started", **style, flow_in=2, traceback=True, gpu=False))
profd.mark("mark", **style)
profd.counter("queue", 12, domain="db")
