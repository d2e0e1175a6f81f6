"""Reading back what an offline W&B run stored."""

import json


def wandb_records(file):
    """Yield the records of an offline run. Its log is LevelDB's, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(whole)
            whole = b""


def wandb_run(file):
    def plain(items):
        return {one.key or "/".join(one.nested_key): json.loads(one.value_json) for one in items}

    run = {"config": {}, "summary": {}, "rows": []}
    for record in wandb_records(file):
        kind = record.WhichOneof("record_type")
        if kind in ("config", "summary"):
            run[kind] |= plain(getattr(record, kind).update)
        elif kind == "history":
            run["rows"].append(plain(record.history.item))
        elif kind == "run":
            run |= {"id": record.run.run_id, "name": record.run.display_name}
        elif kind == "exit":
            run["exit"] = record.exit.exit_code
    return run
