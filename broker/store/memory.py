"""The levels of Redis's memory at which the broker acts. lua/memory.lua keeps the account.

Each level is a share of Redis's `maxmemory`. Lua knows them as `MEMORY.<name>`. Paging begins below them all,
at the setting `page_above`.
"""

# Below this, a batch need not look at the memory at all, and pages come back without asking for room.
ROOMY = 0.5
# Those who send to a deep queue wait for the page store.
THROTTLE = 0.55
# The health checks warn.
WARN = 0.6
# Even the pages that consumers are about to need leave, and none is read ahead.
EVICT_ALL = 0.7
# A page comes back only while its queue's consumers hold less than twice the memory that is free below this.
# A stream's groups bring in entries up to it.
HOLD_BACK_PAGES = 0.8
# Only a queue's first page comes back, and only if its failed messages take less than a page.
NEARLY_FULL = 0.85
# Memory above this does not count as free. It is left for ACKs, pages that come back, and small destinations.
USABLE = 0.9

# A destination may hold this many times the memory that is still free. So the largest is refused first, and
# one that is alone is refused at 72%.
TIMES_FREE = 4
# A destination may always hold this much, however little is free.
SMALL = 1 / 256
# Its dedupe-ids may always take this much if they come from a consumer that is passing messages on.
SMALL_ON_ALLOWANCE = 1 / 4
# The ring of events takes no more than this.
TRACE = 1 / 64

# A replace-id takes so many bytes in its queue's index, which count against an allowance as its message does.
REPLACE_ID_BYTES = 260
