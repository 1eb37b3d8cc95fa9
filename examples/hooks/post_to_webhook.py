#!/usr/bin/env python3
"""Posts a finding to a webhook that takes {"text": ...}, as Slack's and Mattermost's do.

on_finding = "/usr/local/bin/post_to_webhook.py /etc/profd/webhook-url"

The URL is in a file, since it is a secret and every user can read a command line.
"""

import html
import json
import sys
import urllib.request
from pathlib import Path

finding = json.load(sys.stdin)
about = finding["evidence"]
text = (
    f"{finding['check']} in job {about['job']} on {about['host']}: {finding['message']}\n"
    f"Where: {finding['where']}\nTry: {finding['suggestion']}"
)
# Escaped, since a finding quotes users' names, and Slack takes <!channel> for a command.
body = json.dumps({"text": html.escape(text, quote=False)}).encode()
url = Path(sys.argv[1]).read_text().strip()
request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
urllib.request.urlopen(request, timeout=10).close()
