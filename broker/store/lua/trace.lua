-- Tells the node what a batch has done to each message of the queues that are `traced`. See docs/design/trace.rst.
--
-- The news is a list of TracedRuns, in the order in which things happened. Nothing is written here. Callers test
-- `queue.traced` first, so that a batch with no such queue does not load this module.

local batch, envelope = require('batch'), require('envelope')

local trace, runs, last = {}, {}, {}

local PREVIEWS, PREVIEW_SIZE = 2, 4096 -- See `Mode` in store/tracing.py.
local HAS_PREVIEW = {[WHAT.SENT] = true, [WHAT.COPIED] = true, [WHAT.ARRIVED] = true}

-- Returns the list of heads for an event, which is the last one's if that was alike.
local function heads_for(queue, what, detail)
  if last.queue ~= queue or last.what ~= what or last.detail ~= detail then
    last = {queue = queue, what = what, detail = detail, heads = {}}
    runs[#runs + 1] = RECORD.TracedRun{tag = queue:tag(), what = what, detail = detail, heads = last.heads}
    batch.traced = batch.traced or EVENT.Traced{time = batch.microseconds, runs = runs}
  end
  return last.heads
end

-- Notes that something has happened to items[first..final]. The `detail` is a time, a reason, a holder or a queue's tag.
function trace.note_each(queue, what, items, first, final, detail)
  local extra = queue.traced == PREVIEWS and HAS_PREVIEW[what] and 1 + PREVIEW_SIZE or 0
  for i = first, final do
    local item = items[i]
    if item ~= '' then -- That is a blank in a pending list.
      if not envelope.inspect(item) then item = envelope.view(item) end
      local heads, _, _, head_size = heads_for(queue, what, detail), envelope.inspect(item)
      heads[#heads + 1] = string.sub(item, 1, head_size + extra)
    end
  end
end

function trace.note(queue, what, item, detail)
  trace.note_each(queue, what, {item}, 1, 1, detail)
end

-- Notes that a message has left its queue for a `cause`, which is a counter's name.
function trace.note_gone(queue, cause, item, reason)
  trace.note(queue, (string.gsub(cause, '_', '-')), item, reason)
end

-- Notes that an operator has moved a message to the queue that an op names as `to`, in this slot or another.
function trace.note_moved(queue, item, scope, to)
  local tag = type(to) == 'number' and require('queue').open(scope, to):tag() or string.match(to, '^%d+ (.*)')
  trace.note(queue, WHAT.MOVED, item, tag)
end

-- Notes that messages have been dropped without being read.
function trace.note_purged(queue)
  heads_for(queue, WHAT.PURGED)
end

-- Notes what a claim has given each of its takers. See `waiting.claim` for a portion.
function trace.note_claimed(queue, holders, portions)
  for taker, portion in ipairs(portions) do
    for _, entry in ipairs(portion ~= 0 and portion or {}) do
      if type(entry) == 'table' then
        trace.note_each(queue, WHAT.DELIVERED, ARGV, entry[1], entry[2], holders[taker])
      else
        trace.note(queue, WHAT.DELIVERED, entry, holders[taker])
      end
    end
  end
end

return trace
