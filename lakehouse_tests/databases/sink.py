"""Lay events out in files, as Kafka and an S3 sink would."""

from collections import Counter, defaultdict


def sink_files(events, rng, partitions, keep_tombstones, starts=None):
    """Return the events of each file, by its path without an extension. `starts` counts each partition's records."""
    files, starts = {}, Counter() if starts is None else starts
    for (topic, partition), log in _partitioned(events, rng, partitions).items():
        offset = 0
        while offset < len(log):
            size = rng.randint(1, max(3, len(log) // 2))
            kept = [event for event in log[offset : offset + size] if keep_tombstones or event.bare != "null"]
            if kept:
                files[
                    f"topics/{topic}/partition={partition}/{topic}+{partition}+{starts[topic, partition] + offset:010}"
                ] = kept
            offset += size
        starts[topic, partition] += len(log)
    return files


def write_files(files, folder, with_schemas, topics_with_key_files):
    for name, events in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _write_lines(folder / f"{name}.json", [event.with_schema if with_schemas else event.bare for event in events])
        if events[0].topic in topics_with_key_files:
            _write_lines(folder / f"{name}.keys.json", [event.key for event in events])


def _partitioned(events, rng, partitions):
    """Kafka hashes a key. Records without one, such as truncates, stick to any partition for a while."""
    logs, sticky = defaultdict(list), 0
    for event in events:
        if rng.random() < 0.1:
            sticky = rng.randrange(partitions)
        logs[event.topic, sticky if event.key == "null" else event.key_hash % partitions].append(event)
    return logs


def _write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
