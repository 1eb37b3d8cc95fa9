"""From step 1,500, each step searches a list that keeps growing, so steps slow down gradually.

The last take about four times as long as the first. The list stays within a few megabytes.
"""

from tiny import train_step

seen = []


def count_duplicates(ids):
    return sum(each in seen for each in ids)


for step in range(2400):
    train_step()
    if step >= 1500:
        ids = range(step * 32, (step + 1) * 32)
        count_duplicates(ids)
        seen.extend(ids)
