-- Counts the stubs that name each large body, and gives the body up once there are none. docs/design/bundles.rst has the
-- design.
--
-- A stub is counted wherever Redis stores it. Those in a queue, whether waiting or pending, are counted twice: in the
-- queue's `stubs` hash, so that a queue can be deleted unread, and in the slot's `bundles` hash. Those in transit, as in an
-- outbox, are only in the second. The counts change when the batch ends, so a message that moves is never without one.
--
-- Both hashes are by bundle. A queue's has a JSON object of counts by body number. The slot's has a *record*, as JSON:
--   sizes, counts  for each body
--   stored         the size of the bodies that the file has, or will have once it is thinned
--   thinning       the bundle's entry among the pages that have been given up, if it is to be thinned
--
-- A stub is known here by its *label*, which is "<bundle> <body number>".

local batch, common, envelope = require('batch'), require('common'), require('envelope')

local call, write = redis.call, batch.write
local stubs = {}

local LEAST_SHARE_NEEDED = 0.6 -- A bundle is thinned once less than this share of it is needed.
local BUNDLES, ABANDONED = batch.slot_key('bundles'), batch.slot_key('abandoned')

-- Changes are kept as {[bundle] = {[body number, as text] = how many more stubs}}.
local slot_changes, abandoned_now = {}, 0

local function add(changes, bundle, number, amount)
  changes[bundle] = changes[bundle] or {}
  changes[bundle][number] = (changes[bundle][number] or 0) + amount
end

-- Returns an item's bundle and body number, if it is a stub. Those whose bodies were lost are all counted under a bundle
-- that does not exist.
local function place_of(item)
  local from = envelope.reference_at(item)
  if not from then return nil end
  local bundle, number = string.match(item, '^(%S+) (%d+) %x+$', from)
  return bundle or 'lost', number or '0'
end

function stubs.has_body_to_read(item)
  return (place_of(item) or 'lost') ~= 'lost'
end

-- Returns the key of a queue's counts, if it has any. It ends in a time, since an earlier queue's may still be there.
function stubs.key(queue)
  local since = queue:get('stubs_since')
  return since and queue:key('stubs') .. ':' .. common.integer(since)
end

function stubs.label(item)
  local bundle, number = place_of(item)
  return bundle and bundle .. ' ' .. number
end

local function count(queue, sign, bundle, number)
  if not bundle then return end
  batch.has_stubs = true
  if not queue then return add(slot_changes, bundle, number, sign) end
  queue.stub_changes = queue.stub_changes or {}
  add(queue.stub_changes, bundle, number, sign)
  queue:count('stubs', sign)
end

-- Counts one more or one fewer of an item, if it is a stub: in a queue, or with none, in transit.
function stubs.count(queue, item, sign)
  count(queue, sign, place_of(item))
end

function stubs.count_label(queue, label, sign)
  count(queue, sign, string.match(label, '^(%S+) (%d+)'))
end

function stubs.count_each(queue, items, sign)
  for _, item in ipairs(items) do
    stubs.count(queue, item, sign)
  end
end

-- Counts off the stubs of deleted queues, for a slice of their bundles. Returns whether any may be left.
function stubs.count_off_abandoned()
  local left, keys = batch.SLICE_ITEMS, {}
  batch.has_stubs = true
  while left > 0 do
    keys = keys[1] and keys or call('SMEMBERS', ABANDONED)
    local key = table.remove(keys)
    if not key then return false end
    local entries = common.as_table(call('HRANDFIELD', key, left, 'WITHVALUES'))
    for bundle, counts in pairs(entries) do
      for number, each in pairs(cjson.decode(counts)) do
        add(slot_changes, bundle, number, -each)
      end
      left = left - write('HDEL', key, bundle)
    end
    if call('EXISTS', key) == 0 then write('SREM', ABANDONED, key) end
  end
  return true
end

-- Counts off all the stubs of a queue that is being deleted. If they are many, the collector sees to the rest.
function stubs.abandon(queue)
  queue.stub_changes, abandoned_now = nil, abandoned_now + 1
  local key = stubs.key(queue)
  if not key then return end
  write('SADD', ABANDONED, key)
  if abandoned_now > 1 or stubs.count_off_abandoned() then batch.report(EVENT.PagesGivenUp{}) end
end

-- Applies a queue's changes to its hash, and passes them on to the slot's. A queue cannot count off more than it has
-- counted, so a stub that another program has put there takes no body from other queues.
local function save_queue(queue)
  if not stubs.key(queue) then queue:set('stubs_since', batch.microseconds) end
  local key = stubs.key(queue)
  for bundle, changes in pairs(queue.stub_changes) do
    local counts, has_changed = cjson.decode(call('HGET', key, bundle) or '{}'), false
    for number, change in pairs(changes) do
      local before = counts[number] or 0
      local after = math.max(0, before + change)
      if after ~= before then
        counts[number], has_changed = after > 0 and after or nil, true
        add(slot_changes, bundle, number, after - before)
      end
    end
    if has_changed and next(counts) then
      write('HSET', key, bundle, cjson.encode(counts))
    elseif has_changed then
      write('HDEL', key, bundle)
    end
  end
  if call('EXISTS', key) == 0 then
    queue:set('stubs', nil)
    queue:set('stubs_since', nil)
  end
end

-- Enters a bundle, or the rest of it if `kept` has the numbers of some bodies, among the pages that have been given up.
local function give_up(bundle, kept)
  local entry = kept and bundle .. ' ' .. table.concat(kept, ',') or bundle
  require('segments').give_up_page({page = entry, branch = string.match(bundle, '%d+$')})
  return entry
end

-- Gives up a bundle that a node may have written for a batch which never ran.
function stubs.give_up_if_unused(bundle)
  if call('HEXISTS', BUNDLES, bundle) == 0 then give_up(bundle) end
end

-- Applies changes to a bundle's record. A body that has been given up stays so, since its file may be gone.
local function save_record(bundle, record, changes, is_new)
  local needed, kept, by_number = 0, {}, {}
  for number, change in pairs(changes) do
    by_number[tonumber(number)] = change
  end
  for number, size in ipairs(record.sizes) do
    local users = record.counts[number] or 0
    if users > 0 or is_new then users = math.max(0, users + (by_number[number] or 0)) end
    record.counts[number] = users
    if users > 0 then needed, kept[#kept + 1] = needed + size, number end
    if is_new then record.stored = record.stored + size end
  end
  local is_sparse = needed == 0 or needed < LEAST_SHARE_NEEDED * record.stored
  if is_sparse and record.thinning then write('HDEL', require('segments').given_up_key(), record.thinning) end
  if needed == 0 then
    write('HDEL', BUNDLES, bundle)
    return give_up(bundle)
  end
  if is_sparse then record.stored, record.thinning = needed, give_up(bundle, kept) end
  write('HSET', BUNDLES, bundle, cjson.encode(record))
end

-- Writes the counts as the batch ends. `new` is {name, sizes}, if the node has written a bundle for this batch.
function stubs.save(new)
  for _, queue in require('queue').each() do
    if queue.stub_changes then save_queue(queue) end
  end
  if new then
    save_record(new.name, {sizes = new.sizes, counts = {}, stored = 0}, slot_changes[new.name] or {}, true)
    slot_changes[new.name] = nil
    write('HINCRBY', KEYS[KEY.LEASE], 'bundles', 1)
  end
  for bundle, changes in pairs(slot_changes) do
    local record = call('HGET', BUNDLES, bundle)
    if record then save_record(bundle, cjson.decode(record), changes) end
  end
end

return stubs
