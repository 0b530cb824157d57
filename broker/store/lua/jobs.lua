-- Lets a repeating job keep its turn when it is replaced by one with the same schedule.
--
-- A job's turn is a header, "<due> <steps taken> <digest of its schedule>" (see model/job.py). The new job simply takes the
-- header and the time of the old one. But a job that a node holds may or may not be about to fire. So its replacement is
-- *parked* at the end of time, and is given its turn when the old one leaves that node.

local envelope, replace_ids, replacing = require('envelope'), require('replace_ids'), require('replacing')
local batch, waiting = require('batch'), require('waiting')

local jobs = {}

local PARKED = ENVELOPE.LATEST_TIME

local function turn_of(item)
  return envelope.header(item, TEXT.TURN_HEADER) or ''
end

local function have_one_schedule(item, other)
  return string.match(turn_of(item), '%x*$') == string.match(turn_of(other), '%x*$')
end

-- Returns the job with the turn of another, or nothing if they have different schedules.
local function with_turn_of(item, other)
  if not have_one_schedule(item, other) then return nil end
  local own, turn = turn_of(item), turn_of(other)
  local label = '\n' .. TEXT.TURN_HEADER .. ':'
  local lines = '\n' .. envelope.headers(item)
  local _, label_end = string.find(lines, label, 1, true)
  lines = string.sub(lines, 2, label_end) .. turn .. string.sub(lines, label_end + #own + 1)
  return envelope.rewrite(item, envelope.fields(item), lines)
end

local function find_waiting(queue, item)
  local entry = replace_ids.find(queue, item)
  return entry and replacing.locate(queue, entry)
end

-- Returns a new job as it is to be stored, and until when it is to wait in place of `time`.
function jobs.inherit(queue, item, time)
  if replace_ids.is_held(queue, item) then return item, PARKED end
  local old = find_waiting(queue, item)
  local heir = old and old.item and with_turn_of(item, old.item)
  if heir then return heir, old.due or batch.now end
  return item, time
end

local function find_parked(queue, item)
  local found = find_waiting(queue, item)
  return found and found.due == PARKED and found
end

-- Returns whether a job that a node holds may still fire. One that has only been sent again may, or else an application that
-- often did so could keep it from ever firing.
function jobs.may_fire(queue, item)
  local mark = replace_ids.mark_of(queue, item)
  if not mark then return true end
  local parked = mark ~= 'cancelled' and find_parked(queue, item)
  return parked and have_one_schedule(parked.item, item)
end

-- Wakes any job that was parked behind an item which is leaving a node. `rest` is what would have waited in its place
-- until `time`. Without that, the parked job begins afresh.
function jobs.hand_over(queue, item, rest, time)
  local parked = find_parked(queue, item)
  if not parked then return end
  waiting.undelay(queue, parked.member)
  local heir = rest and with_turn_of(parked.item, rest)
  if heir then return waiting.delay(queue, heir, time or batch.now) end
  waiting.delay(queue, parked.item, tonumber(string.match(turn_of(parked.item), '^%d+')) or PARKED)
end

return jobs
