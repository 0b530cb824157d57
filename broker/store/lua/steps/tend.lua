-- tend: do a slice of whatever time has made due on a queue, and note when to come back.
-- It also repairs the queue's entries in the indexes. Safe to run at any time, on any node.
-- op: queue; burial, for expired messages; see Queue:give_up; unlisted, if the index lacks it.

local CHUNK = 32
-- A sweep for expired messages reads the whole queue, so it paces itself and then rests.
local SWEEP_PAUSE_MS, LEAST_REST_MS, REST_MS_PER_MESSAGE = 10, 50, 0.05

-- Each chore returns when it is next due, or nothing.

local function promote_delayed(queue)
  local due, bytes = {}, 0
  repeat
    local members = read('ZRANGE', queue.delayed, '-inf', integer(now), 'BYSCORE', 'LIMIT', #due, CHUNK)
    for _, member in ipairs(members) do
      due[#due + 1], bytes = member, bytes + #member
    end
  until #members < CHUNK or #due >= SLICE_ITEMS or bytes >= SLICE_BYTES

  -- Each leaves the set by itself, so that a failure further on cannot have it promoted again.
  local function take_out(member)
    local item = select(2, split_delayed(member))
    write('ZREM', queue.delayed, member)
    queue:weigh_delayed(item, -1)
    return item
  end

  -- A retry has already waited its turn, and a scheduled message has not.
  local retries = {}
  for _, member in ipairs(due) do
    local item = select(2, split_delayed(member))
    if envelope.inspect(item) and envelope.fields(item).deliveries > 0 then
      retries[#retries + 1] = member
    else
      queue:take_in(take_out(member), envelope.expiry(item))
    end
  end
  for i = #retries, 1, -1 do
    queue:put_back(take_out(retries[i]))
  end
  return tonumber(read('ZRANGE', queue.delayed, 0, 0, 'WITHSCORES')[2])
end

-- Returns where the next slice begins, or nothing at the end of the list.
local function sweep_slice(queue, list, bookmark, burial)
  local shift = queue:shift(list)
  local from, positions, earliest = math.max(0, (bookmark or shift) - shift), {}, math.huge
  local items = read_from(list.key, from, SLICE_ITEMS, SLICE_BYTES)
  for i, item in ipairs(items) do
    local expiry = envelope.expiry(item)
    if expiry > now then
      earliest = math.min(earliest, expiry)
    elseif expiry > 0 then
      queue:give_up(item, 'expired', burial)
      queue:weigh(item, -1)
      positions[#positions + 1] = from + i - 1
    end
  end
  local is_last = from + #items >= read('LLEN', list.key)
  queue:remove(list, positions)
  if #positions > 0 then queue:count('unclaimed', #positions) end
  if earliest < math.huge then queue:note_expiry(earliest) end
  return not is_last and shift + from + #items or nil
end

local function sweep_expired(queue, op)
  local place, bookmark = queue:get('sweep_list'), queue:get('sweep_at')
  if not place then
    local start = math.max(queue:get('expires') or math.huge, queue:get('sweep_after') or 0)
    if start > now then return start end
    write('HDEL', queue.meta, 'expires') -- the sweep finds the next one
  end
  for i = place or 1, #queue:lists() do
    bookmark = sweep_slice(queue, queue:lists()[i], bookmark, op.burial)
    if bookmark then
      write('HSET', queue.meta, 'sweep_list', i, 'sweep_at', integer(bookmark))
      return queue:get('expires') and now + SWEEP_PAUSE_MS or now
    end
  end
  local rested = now + LEAST_REST_MS + math.floor(queue:length() * REST_MS_PER_MESSAGE)
  write('HDEL', queue.meta, 'sweep_list', 'sweep_at')
  write('HSET', queue.meta, 'sweep_after', integer(rested))
  return math.max(queue:get('expires') or math.huge, rested)
end

local function finish_shedding(queue)
  if not queue:get('shedding') then return end
  write('HDEL', queue.meta, 'shedding')
  if queue.policy.overflow ~= 'reject' then queue:shed(SLICE_ITEMS) end
  return queue:get('shedding') and now
end

local function trim_stream(queue)
  if queue:is_stream() and not wrong_type(KEYS[queue.policy.stream], 'stream') then
    return streams.trim(queue)
  end
end

-- A stream's key outlives its entries, and is worth keeping while it has entries or groups.
local function has_contents(queue)
  if not queue:is_stream() then
    return queue:length() > 0 or queue:get('bound') or queue:get('kept') or queue:get('paused')
  end
  local stream = KEYS[queue.policy.stream]
  return not wrong_type(stream, 'stream') and read('EXISTS', stream) == 1
    and (read('XLEN', stream) > 0 or #read('XINFO', 'GROUPS', stream) > 0)
end

-- Other programs push and pop without telling anyone. What they leave is a length that the counters
-- do not explain, and bare items.
local function notice_native_use(queue)
  local trace = queue:length() - (queue:get('enqueued') or 0)
  for _, list in ipairs(queue:lists()) do
    trace = trace + queue:shift(list)
  end
  local newest = not queue.policy.raw and read('LINDEX', queue.ready, 0)
  if newest and not envelope.inspect(newest) then
    trace = trace + tonumber(string.sub(envelope.identity(newest), 1, 10), 16)
  end
  if trace ~= (queue:get('native_trace') or 0) then
    write('HSET', queue.meta, 'native_trace', integer(trace))
    queue:note_use()
  end
end

local function forget_if_idle(queue, op)
  local temporary, abandoned = locks.is_temporary(queue)
  if abandoned and read('EXISTS', queue.holders) == 0 then return queue:delete() end
  local in_use, lifetime = read('EXISTS', queue.holders, queue.delayed) > 0, queue.policy.expire_after
  local worth_keeping = in_use or has_contents(queue)
  if worth_keeping then
    queue:enrol()
    if op.unlisted then queue:index() end
  end
  if in_use or (worth_keeping and not lifetime) then return temporary and now + batch.idle_ms or nil end

  if worth_keeping then notice_native_use(queue) end
  local time = (queue:get('used') or queue:get('created') or 0) + (lifetime or batch.idle_ms)
  if time > now then return time end
  if queue:is_stream() and not wrong_type(KEYS[queue.policy.stream], 'stream') then
    write('UNLINK', KEYS[queue.policy.stream])
  end
  bindings.save(queue.tag, {})
  queue:delete()
end

steps.tend = {}

function steps.tend.run(op)
  local queue = Queue.open(op.queue)
  local next_due = math.huge
  if queue:check() or check_queue(op.burial) then
    -- Someone has to remove a key by hand first.
    next_due = now + 1000
  else
    for _, chore in ipairs({promote_delayed, sweep_expired, finish_shedding, trim_stream, forget_if_idle}) do
      next_due = math.min(next_due, chore(queue, op) or math.huge)
    end
    if read('EXISTS', queue.meta) == 0 then next_due = math.huge end
  end
  if next_due ~= (tonumber(read('ZSCORE', keys.due, queue.tag)) or math.huge) then
    write('ZREM', keys.due, queue.tag)
    queue.tended_by = nil
    if next_due < math.huge then queue:tend_by(next_due) end
  end
end

-- due: which queues want tending.
-- op: count, the most to name.
-- Returns their tags. The wait for the next one is reported as news.

steps.due = {}

function steps.due.run(op)
  local tags = read('ZRANGE', keys.due, '-inf', integer(now), 'BYSCORE', 'LIMIT', 0, op.count)
  local following = read('ZRANGE', keys.due, #tags, #tags, 'WITHSCORES')[2]
  if following then report('due', following - now) end
  return tags
end
