-- All queue operations. Each is one invocation of this script, and is therefore atomic.
-- ARGV holds the operation's name, the session id, and then the operation's arguments.
--
-- Invariant: while the session is intact, each outstanding assignment is either in the stream or in the result list.

-- Hash: `session` (id), `job` (digest), `text` (configuration), `orders` (worker directives), `surveys` (poll count).
local session_key = KEYS[1]
-- Stream of assignments, with the fields `lot` (id) and `sealed` (encrypted request).
local stream_key = KEYS[2]
-- List in which assignment ids and encrypted results alternate.
local results_key = KEYS[3]
-- Hash from a worker's name to "<time of last heartbeat> <preferred assignment size>".
local workers_key = KEYS[4]
-- The encrypted error message of the last worker that failed.
local failure_key = KEYS[5]
-- Set of the keys of all bitmaps, and the prefix of those keys.
local bitmaps_key = KEYS[6]
-- Exists after a run has finished. Its remaining TTL shows when.
local ended_key = KEYS[7]

local GROUP = 'workers'
local SESSION_TTL_MS, WORKER_TTL_MS, ENDED_TTL_MS = 15000, 3000, 86400000

local function get_bitmap_key(kind, assignment_id)
  return bitmaps_key .. ':' .. kind .. ':' .. assignment_id
end

local function store_bitmap(kind, assignment_id, bitmap)
  local key = get_bitmap_key(kind, assignment_id)
  redis.call('SET', key, bitmap)
  redis.call('SADD', bitmaps_key, key)
end

local function read_bitmap(kind, assignment_id)
  return redis.call('GET', get_bitmap_key(kind, assignment_id)) or ''
end

local function pop_bitmap(kind, assignment_id)
  local bitmap = read_bitmap(kind, assignment_id)
  local key = get_bitmap_key(kind, assignment_id)
  redis.call('DEL', key)
  redis.call('SREM', bitmaps_key, key)
  return bitmap
end

local function delete_all_keys()
  for _, key in ipairs(redis.call('SMEMBERS', bitmaps_key)) do
    redis.call('DEL', key)
  end
  redis.call('DEL', unpack(KEYS))
end

local function get_time_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Returns one size for each live worker, and removes the workers whose heartbeat has expired.
local function list_preferred_sizes()
  local fields = redis.call('HGETALL', workers_key)
  local now_ms = get_time_ms()
  local sizes = {}
  for index = 1, #fields, 2 do
    local heartbeat_ms, size = string.match(fields[index + 1], '(%d+) (%d+)')
    if now_ms - heartbeat_ms < WORKER_TTL_MS then
      table.insert(sizes, tonumber(size))
    else
      redis.call('HDEL', workers_key, fields[index])
    end
  end
  return sizes
end

local function get_owner(stream_id)
  local pending = redis.call('XPENDING', stream_key, GROUP, stream_id, stream_id, 1)[1]
  return pending and pending[2] or false
end

-- Those in `session_operations` run only while the caller's session is intact.
local operations, session_operations = {}, {}

function operations.open_session(session_id, job_digest, config, directives)
  if (redis.call('HGET', session_key, 'job') or job_digest) ~= job_digest then
    return 0
  end
  delete_all_keys()
  redis.call('XGROUP', 'CREATE', stream_key, GROUP, 0, 'MKSTREAM')
  redis.call('HSET', session_key, 'session', session_id, 'job', job_digest, 'text', config, 'orders', directives, 'surveys', 0)
  return redis.call('PEXPIRE', session_key, SESSION_TTL_MS)
end

-- Returns the session's id and configuration, and the milliseconds since the last run finished. Either may be nil.
function operations.find_session()
  local session = redis.call('HMGET', session_key, 'session', 'text')
  local remaining_ttl_ms = redis.call('PTTL', ended_key)
  return { session[1] and session, remaining_ttl_ms >= 0 and ENDED_TTL_MS - remaining_ttl_ms }
end

function operations.close_session(session_id, is_run_finished)
  if (redis.call('HGET', session_key, 'session') or session_id) == session_id then
    delete_all_keys()
    if is_run_finished == '1' then
      redis.call('SET', ended_key, session_id, 'PX', ENDED_TTL_MS)
    end
  end
  return 1
end

function session_operations.post_assignment(assignment_id, encrypted_request, queued_bitmap)
  store_bitmap('queued', assignment_id, queued_bitmap)
  return redis.call('XADD', stream_key, '*', 'lot', assignment_id, 'sealed', encrypted_request)
end

-- `poll_count` detects a restart from a snapshot, and `outstanding_count` detects a lost assignment.
function session_operations.poll_queue(poll_count, outstanding_count, directives)
  local stream_length = redis.call('XLEN', stream_key)
  local results = redis.call('LRANGE', results_key, 0, -1)
  local stored_poll_count = redis.call('HINCRBY', session_key, 'surveys', 1)
  if stored_poll_count ~= tonumber(poll_count) or stream_length + #results / 2 ~= tonumber(outstanding_count) then
    return false
  end
  local completed = {}
  for index = 1, #results, 2 do
    local id = results[index]
    table.insert(completed, { id, results[index + 1], pop_bitmap('queued', id), pop_bitmap('written', id) })
  end
  local encrypted_failure = redis.call('GET', failure_key)
  redis.call('DEL', results_key, failure_key)
  redis.call('HSET', session_key, 'orders', directives)
  redis.call('PEXPIRE', session_key, SESSION_TTL_MS)
  local claimed_count = redis.call('XPENDING', stream_key, GROUP)[1]
  return { stream_length - claimed_count, list_preferred_sizes(), completed, encrypted_failure }
end

session_operations.get_owner = get_owner

-- Resets the idle time of the worker's stream entries. Without the owner check, XCLAIM would take back an entry that
-- another worker has claimed.
function session_operations.send_heartbeat(worker_name, preferred_size, ...)
  for _, stream_id in ipairs({ ... }) do
    if get_owner(stream_id) ~= worker_name then
      return false
    end
    redis.call('XCLAIM', stream_key, GROUP, worker_name, 0, stream_id, 'JUSTID')
  end
  redis.call('HSET', workers_key, worker_name, string.format('%.0f %s', get_time_ms(), preferred_size))
  return { redis.call('HGET', session_key, 'orders'), #list_preferred_sizes() }
end

-- An assignment that has been idle for `claim_after_ms` takes priority over a new one.
function session_operations.claim_assignment(worker_name, claim_after_ms)
  local expired = redis.call('XPENDING', stream_key, GROUP, 'IDLE', claim_after_ms, '-', '+', 1)[1]
  local entry
  if expired then
    entry = redis.call('XCLAIM', stream_key, GROUP, worker_name, 0, expired[1])[1]
  else
    local streams = redis.call('XREADGROUP', 'GROUP', GROUP, worker_name, 'COUNT', 1, 'STREAMS', stream_key, '>')
    entry = streams and streams[1][2][1]
  end
  if not entry then
    return false
  end
  local _, assignment_id, _, encrypted_request = unpack(entry[2])
  return { entry[1], assignment_id, encrypted_request, read_bitmap('queued', assignment_id), expired and 1 or 0 }
end

-- XACK does not check who owns an entry.
function session_operations.submit_result(worker_name, stream_id, assignment_id, encrypted_result, written_bitmap)
  if get_owner(stream_id) ~= worker_name then
    return 0
  end
  store_bitmap('written', assignment_id, written_bitmap)
  redis.call('RPUSH', results_key, assignment_id, encrypted_result)
  redis.call('XACK', stream_key, GROUP, stream_id)
  return redis.call('XDEL', stream_key, stream_id)
end

function session_operations.unregister_worker(worker_name, encrypted_failure)
  if encrypted_failure ~= '' then
    redis.call('SET', failure_key, encrypted_failure)
  end
  if #redis.call('XPENDING', stream_key, GROUP, '-', '+', 1, worker_name) == 0 then
    redis.call('XGROUP', 'DELCONSUMER', stream_key, GROUP, worker_name)
  end
  return redis.call('HDEL', workers_key, worker_name)
end

local operation_name, session_id = ARGV[1], ARGV[2]
if operations[operation_name] then
  return operations[operation_name](session_id, unpack(ARGV, 3))
end
local is_session_intact = redis.call('HGET', session_key, 'session') == session_id
  and not redis.pcall('XPENDING', stream_key, GROUP).err
return is_session_intact and session_operations[operation_name](unpack(ARGV, 3))
