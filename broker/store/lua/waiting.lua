-- A queue's waiting messages, ready and delayed. Nothing else adds to them or removes from them, so the
-- byte count, the bookmarks, the index of replace ids, the meters and the counts of stubs and retries follow from here
-- alone.
--
-- A queue has one ready list, or once it `has_priorities`, one for each. Position 0 of a list is its
-- front. A list's `shift` counts removals less additions at the front, so position + shift is a *bookmark*,
-- which may fall back but never passes the message that it marked. `put_back` counts those additions.
--
-- Closing a gap takes time for each item between it and the nearer end. So a removal from deep in a list leaves a
-- *blank*, which `blanks` counts. A list's `length` includes them. Readers that do not expect any compact it first.
--
-- A list that has outgrown memory begins with `sealed` positions in segments (see segments.lua), and its key has the
-- rest. A *sublist* is one of those segments or that rest, as {key, from (its first position), span, segment}.
--
-- What this batch brings for the back of a list stays in Lua, as the list's `arrivals`, until a step looks at the lists or
-- the batch ends. So a claim can put it straight into a pending list, and need not send back what the node has only just
-- sent. An arrival is a run of envelopes, {items, first, last, is_grouped}, and the queue is `arriving` so many in all.

local batch = require('batch')

local call, write, min = redis.call, batch.write, math.min
local waiting = {}

local DEEP, ITEMS_FOR_EACH_BLANK = 2048, 64

-- Pushes the envelopes of some arrivals with as few commands as it can. Returns how many.
local function push_arrivals(key, arrivals)
  local items, first, last = arrivals[1].items, arrivals[1].first, arrivals[1].last
  if arrivals[2] then
    items, first, last = {}, 1, 0
    for _, arrival in ipairs(arrivals) do
      for i = arrival.first, arrival.last do
        items[last + 1], last = arrival.items[i], last + 1
      end
    end
  end
  for from = first, last, 4000 do -- `unpack` fails at 8,000 values.
    write('LPUSH', key, unpack(items, from, min(last, from + 3999)))
  end
  return last - first + 1
end

-- Returns the ready lists in the order of delivery, each {key, priority, shift (its field), length, sealed}, without the
-- arrivals. A length is an error's table if the key holds something else.
local function stored_lists(queue)
  if queue.lists then return queue.lists end
  local usual = {key = queue.ready, priority = 4, shift = 'shift:4', length = redis.pcall('LLEN', queue.ready), sealed = 0}
  queue.lists = {usual}
  if queue.numbers.has_priorities then
    for priority = 9, 0, -1 do
      local list = usual
      if priority ~= usual.priority then
        local key = queue.ready .. ':' .. priority
        list = {key = key, priority = priority, shift = 'shift:' .. priority, length = redis.pcall('LLEN', key), sealed = 0}
      end
      queue.lists[10 - priority] = list
    end
  end
  if queue.numbers.sealed then
    for _, list in ipairs(queue.lists) do
      list.sealed = queue:get('span:' .. list.priority) or 0
      if type(list.length) == 'number' then list.length = list.length + list.sealed end
    end
  end
  return queue.lists
end

-- Returns the ready lists in the order of delivery, once the batch's arrivals have been pushed.
function waiting.lists(queue)
  local lists = stored_lists(queue)
  if queue.arriving > 0 then
    for _, list in ipairs(lists) do
      if list.arrivals and list.arrivals[1] then list.length = list.length + push_arrivals(list.key, list.arrivals) end
      list.arrivals = nil
    end
    queue.arriving = 0
  end
  return lists
end

function waiting.list_for(queue, priority)
  local lists = waiting.lists(queue)
  return lists[2] and lists[10 - priority] or lists[1]
end

-- Returns how many messages are ready; or nil and a key if another program has misused it, since ready lists are public.
function waiting.length(queue)
  local lists, length = stored_lists(queue), queue.arriving + (queue.numbers.sealed or 0)
  for i = 1, #lists do
    if type(lists[i].length) ~= 'number' then return nil, lists[i].key end
    length = length + lists[i].length - lists[i].sealed
  end
  return queue.numbers.blanks and math.max(0, length - queue.numbers.blanks) or length
end

-- Returns the sublist that is this segment, or with none, the list's own key.
function waiting.sublist(queue, list, segment)
  if not segment then return {key = list.key, from = list.sealed, span = list.length - list.sealed} end
  local segments = require('segments')
  return {key = segments.key(queue, segment), from = segments.position_of(queue, list, segment), span = segment.span,
    segment = segment}
end

-- Returns the sublist that has this position, or in a gap the next one.
function waiting.sublist_at(queue, list, position)
  return waiting.sublist(queue, list, position < list.sealed and require('segments').at(queue, list, position))
end

-- Reads from one sublist: up to `count` items from `position` on and before `to`, and no more once they pass `size` bytes.
-- Returns {items; bytes; from, the first one's position, which is later if it has skipped a gap; to, where to go on}.
-- If the sublist is out there are no items, `to` is its end, and `page` names what the node has been asked for.
function waiting.read(queue, list, position, count, size, to)
  local sublist = waiting.sublist_at(queue, list, position)
  local from, finish = math.max(position, sublist.from), sublist.from + sublist.span
  count = min(count, min(to or finish, finish) - from)
  if count > 0 and size > 0 and sublist.segment and not require('segments').use(queue, list, sublist.segment) then
    return {items = {}, bytes = 0, from = from, to = finish, page = sublist.segment.page}
  end
  local items, bytes = require('common').read_list(sublist.key, from - sublist.from, count, size)
  return {items = items, bytes = bytes, from = from, to = from + #items}
end

-- Returns the item at a position, if there is one and it is in Redis.
function waiting.item_at(queue, list, position)
  if list.sealed == 0 then return call('LINDEX', list.key, -1 - position) end
  local sublist = waiting.sublist_at(queue, list, position)
  return position >= sublist.from and call('LINDEX', sublist.key, sublist.from - 1 - position)
end

-- Brings the byte count and the indexes up to date with an item that has been added or removed.
-- `place` is where an added one is, as replace_ids.lua has it.
local function account(queue, item, is_delayed, place)
  local envelope, sign = require('envelope'), place and 1 or -1
  if queue.policy.counts_bytes and (not is_delayed or queue.policy.counts_delayed_bytes) then
    local size = envelope.body_size(item)
    require('byte_count').note(queue, sign, size, size)
  end
  local _, grouped, _, flags = envelope.inspect(item)
  if flags and flags >= ENVELOPE.REPLACEABLE then
    if flags >= ENVELOPE.STUB then require('stubs').count(queue, item, sign) end
    if flags % ENVELOPE.STUB >= ENVELOPE.REPLACEABLE then require('replace_ids').note(queue, item, place) end
  end
  if not grouped then return end
  if is_delayed then
    local group = envelope.retried_group(item)
    if group then require('groups').note_retry(queue, group, place and place.due) end
  elseif not place then
    require('groups').note_removed(queue, item)
  end
end

-- Counts an item that has come, or with a sign of -1 has gone, towards its sender's quota. A claim is neither, since what a
-- consumer holds is still stored.
local function meter(queue, item, sign)
  if queue.numbers.metered then require('meters').count(queue, item, sign) end
end

local function note_removed(queue, list, count, segment)
  if segment then return require('segments').note_removed(queue, list, segment, count) end
  list.length = list.length - count
  queue:count(list.shift, count)
end

-- Returns how many messages wait, whether they are ready or delayed.
function waiting.count(queue)
  return waiting.length(queue) + call('ZCARD', queue.delayed)
end

-- Removes the blanks that are in no segment; or `if_many`, only once that costs little for each.
function waiting.compact(queue, if_many)
  if not queue.numbers.blanks or if_many and waiting.length(queue) > ITEMS_FOR_EACH_BLANK * queue.numbers.blanks then
    return
  end
  for _, list in ipairs(stored_lists(queue)) do
    if list.length > list.sealed then note_removed(queue, list, write('LREM', list.key, 0, ENVELOPE.BLANK)) end
  end
  queue:set('blanks', nil)
end

-- Returns the oldest item of a ready list, if it has any; or nil and a page's name if that has to be fetched first.
function waiting.front(queue, list)
  if call('LINDEX', list.key, -1) == ENVELOPE.BLANK then
    queue:set('blanks', queue:get('blanks') or 1) -- Another program may have pushed one, which nothing has counted.
    waiting.compact(queue)
  end
  local slice = waiting.read(queue, list, 0, 1, 1)
  return slice.items[1], slice.page
end

-- Returns when the message at the front of a ready list was sent, if that is known. It fetches no page.
function waiting.oldest(queue, list)
  local envelope, sublist = require('envelope'), waiting.sublist_at(queue, list, 0)
  if sublist.segment and sublist.segment.is_out then return sublist.segment.oldest end
  local item = sublist.segment and call('LINDEX', sublist.key, -1) or waiting.front(queue, list)
  return item and envelope.inspect(item) and envelope.fields(item).enqueued
end

-- Notes that a ready message expires at `time`; 0 is never.
function waiting.note_expiry(queue, time)
  if time > 0 and time < (queue:get('expires') or math.huge) then
    queue:set('expires', time)
    queue:tend_by(math.max(time, queue:get('sweep_after') or 0))
  end
end

-- Gives the queue a list for each priority if its policy asks. It stays so, and a change of policy strands nothing.
local function follow_policy(queue)
  if queue.numbers.has_priorities or not queue.policy.priority then return end
  waiting.lists(queue)
  queue:set('has_priorities', 1)
  queue.lists = nil
end

-- Adds one item to the list for its priority.
local function insert(queue, item, at_front)
  local envelope, segment = require('envelope'), nil
  follow_policy(queue)
  item = queue.policy.raw and envelope.bare(item) or item
  local list = waiting.list_for(queue, envelope.priority(item))
  if at_front and list.sealed > 0 then
    segment = require('segments').put_back(queue, list, item).number
  else
    list.length = list.sealed + write(at_front and 'RPUSH' or 'LPUSH', list.key, item)
    if at_front then queue:count(list.shift, -1) end
  end
  local bookmark = (queue:get(list.shift) or 0) + (at_front and 0 or list.length - 1)
  account(queue, item, false, {priority = list.priority, bookmark = bookmark, segment = segment})
  meter(queue, item, 1)
  waiting.note_expiry(queue, envelope.expiry(item))
  return list
end

local function arrive(queue, list, arrival, charges)
  if queue.numbers.metered then require('meters').count_arrival(queue, arrival, charges) end
  list.arrivals = list.arrivals or {}
  list.arrivals[#list.arrivals + 1] = arrival
  queue.arriving = queue.arriving + arrival.last - arrival.first + 1
end

-- Returns the longest arrival that begins with items[first], and its list; or nothing if that item has to be stored at once,
-- as one that is indexed or has no envelope does. The arrival also has its earliest expiry, and its
-- bodies' sizes. Its stubs are counted here, since it is sure to be stored or claimed.
local function next_arrival(queue, items, first, last)
  local measure, lists = require('envelope').measure, stored_lists(queue)
  local list, is_grouped, expiry, size, largest, following = nil, nil, math.huge, 0, 0, first
  while following <= last do
    local body_size, expires, priority, flags = measure(items[following])
    if not flags or flags % ENVELOPE.STUB >= ENVELOPE.REPLACEABLE then break end
    local own_list = lists[2] and lists[10 - min(9, priority)] or lists[1]
    local has_group = flags % (2 * ENVELOPE.GROUPED) >= ENVELOPE.GROUPED
    if list and (own_list ~= list or has_group ~= is_grouped) then break end
    if flags >= ENVELOPE.STUB then require('stubs').count(queue, items[following], 1) end
    if expires > 0 and expires < expiry then expiry = expires end
    if body_size > largest then largest = body_size end
    list, is_grouped, size, following = own_list, has_group, size + body_size, following + 1
  end
  if not list then return end
  return {items = items, first = first, last = following - 1, is_grouped = is_grouped, expiry = expiry, size = size,
    largest = largest}, list
end

-- Adds envelopes items[first..last] to the back. `ordinary` is the section that brings them, if each is whole and has no
-- flags or expiry, and the queue has no policy.
function waiting.append(queue, items, first, last, ordinary)
  queue:sample()
  queue:count('enqueued', last - first + 1)
  if ordinary and not queue.numbers.has_priorities then
    return arrive(queue, stored_lists(queue)[1], {items = items, first = first, last = last}, ordinary.charges)
  end
  follow_policy(queue)
  -- A list that has been misused fails an insertion now, where an arrival would fail the whole batch later.
  local can_wait = not queue.policy.raw and waiting.length(queue)
  local count, size, largest, expiry = 0, 0, 0, math.huge
  while first <= last do
    local arrival, list
    if can_wait then arrival, list = next_arrival(queue, items, first, last) end
    if arrival then
      arrive(queue, list, arrival)
      count, size = count + arrival.last - first + 1, size + arrival.size
      largest, expiry, first = math.max(largest, arrival.largest), min(expiry, arrival.expiry), arrival.last + 1
    else
      insert(queue, items[first], false)
      first = first + 1
    end
  end
  if count > 0 and queue.policy.counts_bytes then require('byte_count').note(queue, count, size, largest) end
  if expiry < math.huge then waiting.note_expiry(queue, expiry) end
end

-- Puts an item at the front, as the next of its priority to be delivered.
function waiting.put_back(queue, item)
  local list = insert(queue, item, true)
  queue:count('put_back:' .. list.priority, 1)
  queue:report_filled()
end

-- Returns the size of the body of an item that is being handed out, if it is a stub, and otherwise 0.
local function size_beside_redis(queue, item)
  local size, _, _, flags = require('envelope').measure(item)
  if not flags or flags < ENVELOPE.STUB then return 0 end
  queue.has_handed_out_stubs = true
  return size
end

-- Notes that an item with a replace id, or a stub, has joined a pending list. Returns the size of any body that it lacks.
function waiting.note_held(queue, item, flags)
  if flags % ENVELOPE.STUB >= ENVELOPE.REPLACEABLE then require('replace_ids').hold(queue, item) end
  if flags >= ENVELOPE.STUB then require('stubs').count(queue, item, 1) end
  return size_beside_redis(queue, item)
end

local function claim_stored(queue, list, pending, count, size, portion)
  local envelope, key, moved, bytes = require('envelope'), list.key, 0, 0
  local segment = list.sealed > 0 and require('segments').first(queue, list)
  if segment then
    queue.awaits_page = not require('segments').use(queue, list, segment)
    key, count = require('segments').key(queue, segment), queue.awaits_page and 0 or min(count, segment.span)
  end
  while moved < count and bytes < size do
    local item = write('LMOVE', key, pending, 'RIGHT', 'LEFT')
    local whole, grouped, _, flags = envelope.inspect(item)
    if grouped then
      call('LMOVE', pending, key, 'LEFT', 'RIGHT')
      queue.met_group = true
      break
    end
    if queue.policy.counts_bytes or flags ~= 0 then account(queue, item) end
    if flags and flags >= ENVELOPE.REPLACEABLE then bytes = bytes + waiting.note_held(queue, item, flags) end
    if not whole then
      item = envelope.wrap(item)
      call('LSET', pending, 0, item)
    end
    portion[#portion + 1], moved, bytes = item, moved + 1, bytes + #item
  end
  if moved > 0 then note_removed(queue, list, moved, segment) end
  return moved, bytes
end

-- The node still has what it has just sent, so that is given by its places in ARGV, and any expiry that it has been given.
local function add_to_portion(portion, run)
  local source = run.items.made_from
  if run.items == ARGV then
    portion[#portion + 1] = {run.first, run.last}
  elseif source then
    portion[#portion + 1] = {source.offset + run.first, source.offset + run.last, source.expiry}
  else
    for i = run.first, run.last do
      portion[#portion + 1] = run.items[i]
    end
  end
end

local function claim_arrivals(queue, list, pending, count, size, portion)
  local arrivals, taken, moved, bytes, has_stubs = list.arrivals, {}, 0, 0, queue.numbers.stubs
  for i = 1, #arrivals do
    local arrival = arrivals[i]
    if moved >= count or bytes >= size then break end
    if arrival.is_grouped then
      queue.met_group = true
      break
    end
    local items, following, last = arrival.items, arrival.first, min(arrival.last, arrival.first + count - moved - 1)
    while following <= last and bytes < size do
      if has_stubs then bytes = bytes + size_beside_redis(queue, items[following]) end
      following, bytes = following + 1, bytes + #items[following]
    end
    taken[i] = {items = items, first = arrival.first, last = following - 1}
    moved = moved + following - arrival.first
  end
  if moved == 0 then return 0, 0 end
  push_arrivals(pending, taken) -- If this fails, the arrivals are still there to be stored.

  for i = 1, #taken do
    add_to_portion(portion, taken[i])
  end
  -- Only the last of those that it has taken from can have any left.
  local partial = arrivals[#taken]
  partial.first = taken[#taken].last + 1
  local spent = partial.first > partial.last and #taken or #taken - 1
  if spent > 0 then
    for i = 1, #arrivals do
      arrivals[i] = arrivals[i + spent]
    end
  end
  queue.arriving = queue.arriving - moved
  queue:count(list.shift, moved)
  if queue.policy.counts_bytes then
    local bodies = 0
    for _, run in ipairs(taken) do
      bodies = bodies + require('envelope').body_sizes(run.items, run.first, run.last)
    end
    require('byte_count').note(queue, -moved, bodies, 0)
  end
  return moved, bytes
end

-- Moves up to `count` of the oldest to a pending list, and no more once they pass `size` bytes. It stops at
-- one that has a group, and sets `queue.met_group`; and at the end of a segment, or if that is out sets
-- `queue.awaits_page`. Returns the portion, which is envelopes and spans of ARGV, and the number and size of its messages.
function waiting.claim(queue, pending, count, size)
  local lists, portion, moved, bytes = queue.lists, {}, 0, 0
  if queue.numbers.blanks then waiting.compact(queue) end
  for i = 1, #lists do
    local list = lists[i]
    if list.length > 0 then
      local more, more_bytes = claim_stored(queue, list, pending, min(count - moved, list.length), size - bytes, portion)
      moved, bytes = moved + more, bytes + more_bytes
      if list.length > 0 then break end
    end
    if list.arrivals then
      local more, more_bytes = claim_arrivals(queue, list, pending, count - moved, size - bytes, portion)
      moved, bytes = moved + more, bytes + more_bytes
      if list.arrivals[1] then break end
    end
  end
  return portion, moved, bytes
end

local function fingerprint(item)
  return tonumber(string.sub(redis.sha1hex(item), 1, 12), 16)
end

-- Notes where the lists end, since an operator has counted their messages. See queries/extent.py.
function waiting.note_counted(queue)
  for _, list in ipairs(waiting.lists(queue)) do
    if list.length > 0 then queue:set('counted:' .. list.priority, (queue:get(list.shift) or 0) + list.length) end
  end
  local newest = queue.policy.raw and call('LINDEX', queue.ready, 0)
  queue:set('last_counted', newest and fingerprint(newest) or nil)
end

-- Returns how many positions the last counted message of a raw queue is nearer to the front than `position`. If it is not
-- found soon, it is taken to have gone, which spares every message that is there.
local function distance_to_last_counted(queue, position)
  local budget, wanted = 4 * batch.SLICE_BYTES, queue:get('last_counted')
  for at = min(position, call('LLEN', queue.ready) - 1), math.max(0, position - 16 * batch.SLICE_ITEMS), -1 do
    local item = call('LINDEX', queue.ready, -1 - at)
    if fingerprint(item) == wanted then return position - at end
    budget = budget - #item
    if budget < 0 then break end
  end
  return position + 1
end

-- Has the bookmarks that an operator goes by mark the messages that they did at the count. Other programs pop from a raw
-- queue and tell nobody, so its `shift` is put right by where the last counted message now is.
function waiting.make_bookmarks_exact(queue)
  waiting.compact(queue)
  if not (queue.policy.raw and queue:get('last_counted')) then return end
  local list = waiting.list_for(queue, ENVELOPE.DEFAULT_PRIORITY)
  local position = queue:get('counted:' .. list.priority) - 1 - (queue:get(list.shift) or 0)
  local popped = position >= 0 and list.sealed == 0 and distance_to_last_counted(queue, position) or 0
  if popped > 0 then queue:count(list.shift, popped) end
end

-- Closing a gap behind the `counted` end of a list raises the bookmarks of all that were counted. So that end rises with
-- them, and `raised` sums the rises.
local function raise_counted_end(queue, list, sublist, positions)
  local counted_end = queue:get('counted:' .. list.priority)
  if not counted_end then return end
  local first, rise = (queue:get(list.shift) or 0) + sublist.from, 0
  for _, position in ipairs(positions) do
    if first + position >= counted_end then rise = rise + 1 end
  end
  if rise == 0 then return end
  queue:count('counted:' .. list.priority, rise)
  queue:count('raised:' .. list.priority, rise)
end

-- Removes the items at these positions, which are within the sublist and in rising order.
local function remove(queue, list, sublist, positions)
  local count, key, segment = #positions, sublist.key, sublist.segment
  local keeps_places = segment and sublist.from > 0
  if positions[count] == count - 1 and not keeps_places then
    write('LTRIM', key, 0, -1 - count)
    return note_removed(queue, list, count, segment)
  end
  for _, position in ipairs(positions) do
    write('LSET', key, -1 - position, ENVELOPE.BLANK)
  end
  local from_back, from_front = sublist.span - positions[1], positions[count]
  if min(from_back, from_front) > DEEP and not (segment or queue.policy.raw) then
    queue:set('blanks', (queue:get('blanks') or 0) + count)
    return waiting.compact(queue, true)
  end
  if not keeps_places then
    write('LREM', key, from_back < from_front and count or -count, ENVELOPE.BLANK)
    raise_counted_end(queue, list, sublist, positions)
  end
  note_removed(queue, list, count, segment)
end

-- Runs `action(note)`, which calls `note(item, position)` for each item of the list that it has dealt with, in order.
-- Those are removed even if it then fails, so that nothing is done twice. Returns how many.
function waiting.removing(queue, list, action)
  local removals, last, count = {}, nil, 0
  local has_accounts = queue.policy.counts_bytes or queue:get('has_selective_owners')
  local ran, failure = pcall(action, function(item, position)
    if not last or position >= last.sublist.from + last.sublist.span then
      last = {sublist = waiting.sublist_at(queue, list, position), positions = {}}
      removals[#removals + 1] = last
    end
    last.positions[#last.positions + 1], count = position - last.sublist.from, count + 1
    if has_accounts or (string.byte(item, ENVELOPE.FLAGS_AT) or 0) >= ENVELOPE.REPLACEABLE then account(queue, item) end
  end)
  -- The front goes last, since the next segment closes its own gaps when it becomes the first.
  for i = #removals, 1, -1 do
    remove(queue, list, removals[i].sublist, removals[i].positions)
  end
  if not ran then error(failure, 0) end
  return count
end

-- Offers `take(item, position)` each of `items`, which were read from position `from` on.
-- It returns true if it has dealt with the item, false to leave it, or nil to stop. Returns how many it has removed.
function waiting.extract(queue, list, from, items, take)
  return waiting.removing(queue, list, function(note)
    for i, item in ipairs(items) do
      local is_taken = item ~= ENVELOPE.BLANK and take(item, from + i - 1)
      if is_taken == nil then break end
      if is_taken then
        note(item, from + i - 1)
        meter(queue, item, -1)
      end
    end
  end)
end

-- Puts a new item in the place of the one at this position. `first` is for the index of replace ids.
function waiting.overwrite(queue, list, position, old, item, first)
  local sublist, bookmark = waiting.sublist_at(queue, list, position), (queue:get(list.shift) or 0) + position
  write('LSET', sublist.key, sublist.from - 1 - position, item)
  if sublist.segment then require('segments').note_change(queue, sublist.segment) end
  meter(queue, old, -1)
  meter(queue, item, 1)
  account(queue, old)
  account(queue, item, false, {priority = list.priority, bookmark = bookmark, segment = (sublist.segment or {}).number,
    overwritten = queue:get('replaced'), first = first})
  waiting.note_expiry(queue, require('envelope').expiry(item))
  queue:sample()
  queue:count('enqueued', 1)
  local put_back = queue:get('put_back:' .. list.priority) or 0
  require('groups').note_overwritten(queue, list.priority, bookmark, position + 1 - put_back)
end

-- Removes a message from a segment that is out. The entry has its `id`, the `size` of its body, any `stub` label,
-- and if it was `metered`, what it is on its sender's meter.
function waiting.remove_from_page(queue, list, segment, entry)
  if entry.stub then require('segments').remove_stub(queue, segment, entry.stub) end
  if entry.metered then require('segments').count_off_metered(queue, segment, entry.metered) end
  require('segments').add_tombstone(queue, list, segment, entry.id, entry.size)
  require('groups').note_dropped_unread(queue)
  if queue.policy.counts_bytes then require('byte_count').note(queue, -1, entry.size, entry.size) end
end

-- Makes a segment of about `size` bytes from the oldest of a list that are in none. Returns it, unless it is empty,
-- and its messages, oldest first.
function waiting.seal(queue, list, size)
  local is_indexed, messages = call('EXISTS', queue:key('replaceable')) == 1, {}
  local segment, sealed_blanks = require('segments').seal(queue, list, size, function(item, into)
    messages[#messages + 1] = item
    if is_indexed then require('replace_ids').note_sealed(queue, item, into.number) end
  end)
  local blanks = (queue:get('blanks') or 0) - sealed_blanks
  queue:set('blanks', blanks > 0 and blanks or nil)
  return segment, messages
end

-- Drops a segment unread. Returns how many messages it had.
function waiting.drop_segment(queue, list, segment)
  if queue.traced then require('trace').note_purged(queue) end
  if queue.numbers.stubs then require('segments').count_off_stubs(queue, segment) end
  if queue.numbers.metered then require('meters').count_off(queue, require('segments').metered(queue, segment)) end
  require('segments').delete(queue, list, segment)
  require('byte_count').forget(queue)
  require('groups').note_dropped_unread(queue)
  require('replace_ids').prune_soon(queue)
  return segment.count
end

-- Drops what is in the first `count` positions of a ready list, or with no list the `count` that are due first. It
-- may stop sooner. It reads them only if it has to. Returns how many, or a page that has to be fetched first.
function waiting.drop(queue, list, count)
  local first = list and list.sealed > 0 and require('segments').first(queue, list)
  if first and first.span <= count then return waiting.drop_segment(queue, list, first) end
  local must_read = first or queue.numbers.stubs or queue.numbers.metered or queue.traced
    or call('EXISTS', queue:key('replaceable'), queue:key('retrying')) > 0
  local function note_dropped(item)
    if queue.traced then require('trace').note(queue, WHAT.DROPPED, item, 'the queue was purged') end
    return true
  end
  if must_read and list then
    local slice = waiting.read(queue, list, 0, min(count, batch.SLICE_ITEMS), batch.SLICE_BYTES)
    return slice.page or waiting.extract(queue, list, 0, slice.items, note_dropped)
  elseif must_read then
    local members = call('ZRANGE', queue.delayed, 0, min(count, 32) - 1)
    for _, member in ipairs(members) do
      note_dropped(waiting.undelay(queue, member))
    end
    return #members
  elseif list then
    write('LTRIM', list.key, 0, -1 - count)
    note_removed(queue, list, count)
  else
    count = write('ZREMRANGEBYRANK', queue.delayed, 0, count - 1)
  end
  require('byte_count').forget(queue)
  require('groups').note_dropped_unread(queue)
  return count
end

function waiting.drop_all(queue)
  for _, list in ipairs(waiting.lists(queue)) do
    write('UNLINK', list.key)
  end
  if queue.numbers.sealed then require('segments').drop_all(queue, queue.lists) end
  if queue.numbers.stubs then require('stubs').abandon(queue) end
  write('UNLINK', queue.delayed, queue:key('replaceable'), queue:key('namesakes'), queue:key('retrying'))
  queue.lists, queue.numbers.blanks, queue.numbers.sealed = nil, false, false
end

-- Has an item wait until `time`. A member of the delayed set is a sequence number and the item, so that equal bodies stay
-- distinct and equal times keep their order.
function waiting.delay(queue, item, time)
  local sequence = queue:count('sequence', 1)
  write('ZADD', queue.delayed, time, string.format('%016x', sequence) .. item)
  meter(queue, item, 1)
  account(queue, item, true, {due = time, sequence = sequence})
  queue:tend_by(time)
end

-- Has a message that a consumer held wait again: at the front, or with a `time`, until then. If it has been replaced or
-- cancelled meanwhile, it goes now. Returns whether it waits.
function waiting.take_back(queue, item, time)
  local cause = require('envelope').replace_id(item) and require('replace_ids').let_go(queue, item)
  if queue.traced and (cause or not time) then require('trace').note(queue, cause or WHAT.REQUEUED, item) end
  if cause then
    queue:count(cause, 1)
    if queue.policy.system then require('jobs').hand_over(queue, item, cause == 'replaced' and item, time) end
  elseif time then
    waiting.delay(queue, item, time)
    queue:count('retried', 1)
  else
    waiting.put_back(queue, item)
    queue:count('returned', 1)
  end
  return not cause
end

-- Removes a member from the delayed set, and returns its item.
function waiting.undelay(queue, member)
  local item = string.sub(member, 17)
  write('ZREM', queue.delayed, member)
  meter(queue, item, -1)
  account(queue, item, true)
  return item
end

return waiting
