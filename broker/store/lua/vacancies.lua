-- Holds a queue to its max_pending. A *vacancy* is leave for one more message to be with a consumer.
--
-- Nothing is stored for this. The counters say how many messages are pending, so a vacancy comes back however a message
-- leaves its consumer, and also when a dead node's pending lists are requeued.

local vacancies = {}

function vacancies.count(queue)
  return math.max(0, queue.policy.max_pending - queue:pending())
end

-- Wakes the queue's consumers on every node, if the batch has left a vacancy that a waiting message could fill.
function vacancies.announce(queue)
  if not queue.has_settled or (require('waiting').length(queue) or 0) == 0 or vacancies.count(queue) == 0 then return end
  queue:report_filled()
  require('fair_share').wake_others(queue)
end

return vacancies
