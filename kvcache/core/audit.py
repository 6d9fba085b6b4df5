"""Check every redundant structure against the others. Slow: for tests and debugging."""

import numpy as np

from kvcache.core.manager import Manager
from kvcache.core.resume import Offer, Search
from kvcache.core.track import Track
from kvcache.errors import audit
from kvcache.pools.attention import AttentionPool


def check(manager: Manager) -> None:
    tree, checkpoints = manager.retention.tree, manager.retention.checkpoints
    in_tree = tree.check()
    checkpoints.check()
    hanging = sum(len(node.checkpoints) for node in tree.nodes())
    audit(hanging == len(checkpoints.kept), "every checkpoint in the tree is counted")
    pins = [track.pin for track in manager.live if track.pin]
    audit(len(pins) == checkpoints.pinned, "every pin is counted")
    for track in manager.live:
        _check_track(manager, track)
    for pool in manager.pools:
        ledger = pool.ledger
        retained = [t.holdings[pool].check(t.tokens.values, t.runs) for t in manager.live]
        if ledger is tree.ledger:
            held = [in_tree]
        else:
            retained += [pin.spans[ledger].cells for pin in pins]
            held = [checkpoint.spans[ledger].cells for checkpoint in checkpoints.kept]
        ledger.check(retained, held)
        if ledger is tree.ledger and isinstance(pool, AttentionPool):
            tokens = np.concatenate([node.tokens.values for node in tree.nodes()])
            audit(np.array_equal(pool.array.tokens[in_tree], tokens), "cached cells are unchanged")


def _check_track(manager: Manager, track: Track) -> None:
    track.runs.check()
    known = max(track.length + len(manager.stepping.get(track, ())), track.prompt_length)
    audit(len(track.tokens) == track.runs.stop == known, "each token has a position")
    ends = {track.length, track.length + len(manager.stepping.get(track, ()))}
    audit(all(span.stop in ends for span in track.spans().values()), "rows end with their sequence")
    search = Search(track.runs, [Offer(track.length, track.spans())], follows_prompt=True)
    audit(not search.lacking(manager.pools, track.length), "a live sequence can go on")
    if pin := track.pin:
        audit(pin.length <= track.length, "a pin is within its sequence")
        search = manager.rewind_search(track)
        audit(not search.lacking(manager.pools, pin.length), "a pinned length can be resumed")
    offered = track.place.length
    audit(offered <= (track.length if track.edited is None else track.edited), "edits stay private")
    found = manager.retention.tree.match(track.chain, offered)
    audit(found.find() == track.place.find(), "a sequence's place is its own prefix")
