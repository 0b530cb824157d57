-- The ops that do what time has made due.

local admission, batch = require('admission'), require('batch')
local envelope, lifecycle, Queue = require('envelope'), require('lifecycle'), require('queue')
local streams, waiting = require('streams'), require('waiting')

local call, now = redis.call, batch.now
local ops = {}

local CHUNK, LONGEST_GATHER_MS = 32, 30000
-- A sweep for expired messages reads the whole queue, so it paces itself and then rests.
local SWEEP_PAUSE_MS, LEAST_REST_MS, REST_MS_PER_MESSAGE = 10, 50, 0.05

-- Each chore returns when it is next due, or nothing.

-- Takes the messages for which `is_earlier` holds out of one ready list, and adds them to `retries`. Requeued messages are
-- near the front, so it reads on only while it finds some that have been delivered before.
-- Returns false if a page has to be fetched first, and then notes where to go on.
local function gather_from(queue, list, is_earlier, retries)
  local cursor = 'gather_at:' .. list.priority
  local position, has_more = math.max(0, (queue:get(cursor) or -math.huge) - (queue:get(list.shift) or 0)), true
  while has_more and position < math.min(list.length, 32 * batch.SLICE_ITEMS) do
    local slice = waiting.read(queue, list, position, CHUNK, batch.SLICE_BYTES)
    if slice.page then
      queue:set(cursor, (queue:get(list.shift) or 0) + position)
      return false
    end
    local shift = queue:get(list.shift) or 0
    has_more = false
    waiting.extract(queue, list, slice.from, slice.items, function(item)
      if not envelope.was_delivered(item) then return false end
      has_more = true
      if not is_earlier(item) then return false end
      retries[#retries + 1] = item
      return true
    end)
    -- A short slice, at the end of a segment, says too little about what follows it.
    has_more = has_more or #slice.items > 0 and slice.to < math.min(CHUNK, list.sealed)
    position = math.max(0, slice.to + shift - (queue:get(list.shift) or 0))
  end
  queue:set(cursor, nil)
  return true
end

-- Adds to `retries` the earlier messages of their groups that were requeued while the retries waited, so that no retry
-- overtakes them. Returns whether it has finished.
local function gather_requeued(queue, retries)
  local by_list, has_finished = {}, true
  for _, item in ipairs(retries) do
    if envelope.group(item) then
      local list = waiting.list_for(queue, envelope.priority(item))
      by_list[list] = by_list[list] or {}
      table.insert(by_list[list], item)
    end
  end
  for list, grouped in pairs(by_list) do
    if not gather_from(queue, list, require('groups').precedes_any_of(grouped), retries) then has_finished = false end
  end
  return has_finished
end

-- Makes ready the delayed messages that are due. A group's retries return together, when the last is due, so a slice of them
-- may be longer than usual.
local function promote_delayed(queue)
  local delayed, due, bytes = require('delayed'), {}, 0
  repeat
    local members = call('ZRANGE', queue.delayed, '-inf', now, 'BYSCORE', 'LIMIT', #due, CHUNK)
    for _, member in ipairs(members) do
      due[#due + 1], bytes = member, bytes + #member
    end
    local slices = members[CHUNK] and envelope.retried_group((select(2, delayed.split(members[CHUNK])))) and 32 or 1
  until #members < CHUNK or #due >= slices * batch.SLICE_ITEMS or bytes >= slices * batch.SLICE_BYTES
  -- A retry has already waited its turn, and a scheduled message has not. Each leaves the set by itself, so
  -- that a failure further on cannot have it promoted again.
  local retries, items = {}, {}
  for _, member in ipairs(due) do
    local _, item = delayed.split(member)
    local group = envelope.retried_group(item)
    local last_due = group and select(2, require('groups').retries(queue, group)) or 0
    if last_due > now then
      waiting.delay(queue, waiting.undelay(queue, member), last_due)
    elseif envelope.was_delivered(item) then
      retries[#retries + 1], items[#items + 1] = member, item
    else
      admission.take_in(queue, waiting.undelay(queue, member), {is_due = true})
    end
  end
  -- The page may be held back until these very retries have gone, so they wait for it only so long.
  if not gather_requeued(queue, items) and select(2, delayed.at(queue, 0)) > now - LONGEST_GATHER_MS then
    for i = #retries + 1, #items do
      waiting.delay(queue, items[i], now)
    end
    return now + batch.PAGE_WAIT_MS
  end
  local order = items[1] and require('groups').restore_order(items)
  for i = #items, 1, -1 do
    if retries[order[i]] then
      waiting.undelay(queue, retries[order[i]])
      if queue.traced then require('trace').note(queue, WHAT.DUE, items[order[i]]) end
    end
    waiting.put_back(queue, items[order[i]])
  end
  return (select(2, delayed.at(queue, 0)))
end

-- Skips the pages in which nothing has expired. Returns the position after them, and true too if it has gone far enough
-- for one batch.
local function skip_live_pages(queue, list, position)
  for _ = 1, batch.SLICE_ITEMS do
    local sublist = waiting.sublist_at(queue, list, position)
    local segment = sublist.segment
    if not (segment and segment.is_out) then return position end
    if segment.expires > 0 and segment.expires <= now then return position end
    waiting.note_expiry(queue, segment.expires)
    position = sublist.from + sublist.span
  end
  return position, true
end

-- Returns where the next slice begins, or nothing at the end of the list; and any page that it has to wait for.
local function sweep_slice(queue, list, bookmark, rule, scope)
  local shift = queue:get(list.shift) or 0
  local from, has_gone_far = skip_live_pages(queue, list, math.max(0, (bookmark or shift) - shift))
  if has_gone_far then return shift + from end
  local segment = waiting.sublist_at(queue, list, from).segment
  if segment and segment.is_out then
    batch.report(EVENT.PageHasExpired{tag = queue:tag(), page = segment.page, time = now})
    return shift + from, segment.page
  end
  local slice, earliest = waiting.read(queue, list, from, batch.SLICE_ITEMS, batch.SLICE_BYTES), math.huge
  local is_last = slice.to >= list.length
  waiting.extract(queue, list, slice.from, slice.items, function(item)
    local expiry = envelope.expiry(item)
    if expiry > now then earliest = math.min(earliest, expiry) end
    if expiry > now or expiry == 0 then return false end
    admission.give_up(queue, item, 'expired', rule, scope)
    queue:count('unclaimed', 1)
    return true
  end)
  waiting.note_expiry(queue, earliest)
  return not is_last and shift + slice.to or nil
end

local function sweep_expired(queue, op, scope)
  local place, bookmark = queue:get('sweep_list'), queue:get('sweep_at')
  if not place then
    local start = math.max(queue:get('expires') or math.huge, queue:get('sweep_after') or 0)
    if start > now then return start end
    queue:set('expires', nil) -- The sweep finds the next one.
  end
  local lists = waiting.lists(queue)
  for i = place or 1, #lists do
    local page
    bookmark, page = sweep_slice(queue, lists[i], bookmark, op.dead_letter_rule, scope)
    queue:set('sweep_list', bookmark and i)
    queue:set('sweep_at', bookmark)
    if page then return now + batch.PAGE_WAIT_MS end
    if bookmark then return queue:get('expires') and now + SWEEP_PAUSE_MS or now end
  end
  local rested = now + LEAST_REST_MS + math.floor(waiting.length(queue) * REST_MS_PER_MESSAGE)
  queue:set('sweep_after', rested)
  return math.max(queue:get('expires') or math.huge, rested)
end

-- An alias has no consumers, so whatever has reached its list, as from another program, is passed on to its stream.
local function empty_alias(queue)
  local list = queue.policy.is_alias and waiting.lists(queue)[1]
  if not list or list.length == 0 then return end
  local items = waiting.read(queue, list, 0, batch.SLICE_ITEMS, batch.SLICE_BYTES).items
  local count = waiting.extract(queue, list, 0, items, function(item)
    admission.append(queue, {item}, 1, 1)
    return true
  end)
  return count > 0 and now
end

local function finish_shedding(queue, op)
  if not (queue:get('shedding') or op.sheds and queue:get('created')) then return end
  if queue.policy.overflow and queue.policy.overflow ~= 'reject' then
    local due = admission.shed(queue, batch.SLICE_ITEMS)
    if due or not queue:get('recount_list') then return due end
  end
  -- A queue that sheds nothing may still have to find out its size.
  queue:set('shedding', nil)
  if not (queue:get('recount_list') and queue.policy.counts_bytes) then return end
  local length = queue.policy.counts_delayed_bytes and waiting.count(queue) or waiting.length(queue)
  if require('byte_count').is_over(queue, length, 0) == nil then return now end
end

local function prune_replace_ids(queue)
  local is_empty = waiting.count(queue) == 0
  return require('replace_ids').prune(queue, is_empty) and now
end

-- Stops metering a queue that is empty. That also puts right whatever other programs have taken from it.
local function end_metering(queue)
  if not queue.numbers.metered then return end
  local stream = lifecycle.is_stream(queue) and streams.key(queue)
  local left = stream and redis.pcall('XLEN', stream) or waiting.count(queue) + call('EXISTS', queue.holders)
  if left ~= 0 then return end
  require('meters').clear(queue, true)
  queue:set('metered', nil)
end

local function is_sound_stream(queue)
  return lifecycle.is_stream(queue) and not streams.check(queue)
end

local function trim_stream(queue)
  return is_sound_stream(queue) and streams.trim(queue)
end

-- Whether an unused queue still has a reason to stay.
-- A stream's key outlives its entries, and is worth keeping while it has entries or groups.
local function has_contents(queue)
  if queue.policy.group and call('HEXISTS', queue.meta, 'owner') == 1 and streams.place_of(queue) then return true end
  if not lifecycle.is_stream(queue) then
    return waiting.length(queue) > 0 or queue:get('bound') or queue:get('kept') or queue:get('paused')
  end
  local stream = streams.key(queue)
  if queue.policy.has_alias then return true end
  if not is_sound_stream(queue) or call('EXISTS', stream) == 0 then return false end
  return call('XLEN', stream) > 0 or #call('XINFO', 'GROUPS', stream) > 0
end

-- Counts it as use if another program has pushed or popped since the last look. They tell nobody, but what they leave is a
-- length that the counters do not explain, and bare items.
local function notice_native_use(queue)
  local trace = waiting.length(queue) - (queue:get('enqueued') or 0)
  for _, list in ipairs(waiting.lists(queue)) do
    trace = trace + (queue:get(list.shift) or 0)
  end
  local newest = not queue.policy.raw and call('LINDEX', queue.ready, 0)
  if newest and not envelope.inspect(newest) then
    trace = trace + tonumber(string.sub(envelope.identity(newest), 1, 10), 16)
  end
  if trace ~= (queue:get('native_trace') or 0) then
    queue:set('native_trace', trace)
    queue:set('used', now)
  end
end

local function forget_if_idle(queue, op)
  if queue.policy.is_alias then return end -- It goes with its stream.
  local temporary, abandoned = require('locks').is_temporary(queue)
  if abandoned and call('EXISTS', queue.holders) == 0 then return lifecycle.delete(queue) end
  local delete_at = queue.policy.auto_delete and queue:get('delete_at')
  if delete_at and delete_at > now then return delete_at end
  if delete_at and call('EXISTS', queue.holders) == 0 then
    require('home').save_routes(queue:tag(), {})
    return lifecycle.delete(queue)
  end
  local in_use, lifetime = call('EXISTS', queue.holders, queue.delayed) > 0, queue.policy.expire_after_ms
  local worth_keeping, idle_ms = in_use or has_contents(queue), batch.settings().idle_ms
  if worth_keeping then
    lifecycle.enrol(queue)
    if op.unlisted then lifecycle.index(queue) end
  end
  if in_use or (worth_keeping and not lifetime) then return temporary and now + idle_ms end

  if worth_keeping then notice_native_use(queue) end
  local time = (queue:get('used') or queue:get('created') or 0) + (lifetime or idle_ms)
  if time > now then return time end
  if is_sound_stream(queue) then batch.write('UNLINK', streams.key(queue)) end
  require('home').save_routes(queue:tag(), {})
  lifecycle.delete(queue)
end

local CHORES = {
  promote_delayed, sweep_expired, empty_alias, finish_shedding, prune_replace_ids, trim_stream, end_metering, forget_if_idle,
}

local function do_chores(queue, op, scope)
  local next_due = math.huge
  for _, chore in ipairs(CHORES) do
    next_due = math.min(next_due, chore(queue, op, scope) or math.huge)
  end
  return call('EXISTS', queue.meta) == 1 and next_due or math.huge
end

-- tend: do a slice of whatever time has made due on a queue, and note when to come back.
-- It also repairs the queue's entries in the indexes. Safe to run at any time, on any node.
-- op: queue; dead_letter_rule, for expired messages; unlisted, if the index lacks it; sheds, if it has a new cap.
ops.tend = {}

function ops.tend.run(op, scope)
  local queue = Queue.open(scope, op.queue)
  local misuse = lifecycle.check(queue) or lifecycle.check_op(op.dead_letter_rule, scope)
  local next_due = misuse or batch.attempt(do_chores, queue, op, scope)
  if type(next_due) == 'string' then next_due = now + 1000 end -- Someone has to mend a key by hand first.
  if next_due ~= (tonumber(call('ZSCORE', KEYS[KEY.DUE], queue:tag())) or math.huge) then
    batch.write('ZREM', KEYS[KEY.DUE], queue:tag())
    queue.tended_by = nil
    if next_due < math.huge then queue:tend_by(next_due) end
  elseif next_due < math.huge then
    -- More may be due at the very same time than one slice has dealt with.
    batch.report(EVENT.Due{wait_ms = next_due - now})
  end
end

-- due: which queues want tending.
-- op: count, the most to name.
-- Returns their tags. The wait for the next one is reported as news.
ops.due = {}

function ops.due.run(op)
  local tags = call('ZRANGE', KEYS[KEY.DUE], '-inf', now, 'BYSCORE', 'LIMIT', 0, op.count)
  local following = call('ZRANGE', KEYS[KEY.DUE], #tags, #tags, 'WITHSCORES')[2]
  if following then batch.report(EVENT.Due{wait_ms = following - now}) end
  return tags
end

return ops
