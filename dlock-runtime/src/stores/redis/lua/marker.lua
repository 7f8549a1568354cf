-- Part 1 of 4 of the one script: makes sure that the shard has lost no data.
--
-- KEYS[1]  The shard's hash.
-- ARGV[1]  The marker as this connection verified it a moment ago, or '' to verify it now.
-- ARGV[2]  What the client knows: epoch, highest ticket, proposed ticket (0 for the clock's),
--          horizon (-1 for now) and recovery period as doubles, a byte for `strict`, and the
--          cursor of a sweep if it wants one.
-- ARGV[3.] The field of each request's key, then each request.
--
-- Leaves `stored` (marker, counter, each field's value), `epoch`, `counter` and `recovering`.
-- Times are microseconds on the server's clock.
--
-- Invariant: an epoch names one unbroken history of the hash. Whatever may have broken it begins
-- a greater epoch, which issues no ticket until every lease of earlier ones has been reclaimed
-- or has ended.

local call, pack, read, hash, args = redis.call, struct.pack, struct.unpack, KEYS[1], ARGV
local count = (#args - 2) / 2
local stored = call('HMGET', hash, 'marker', 'ticket', unpack(args, 3, count + 2))
local epoch, known, proposal = read('>ddd', args[2])
local marker = stored[1]
local counter = marker == args[1] and stored[2] and read('>d', stored[2])
local verified = not counter or counter < known
local now, recovering

if verified then
  local format = marker and string.match(marker, '^%d+') or '1'
  if format ~= '1' then
    return redis.error_reply('DLOCK ' .. hash .. ' is stored in format ' .. format ..
      ' and this version of dlock reads format 1; upgrade dlock, or use another namespace')
  end
  local server, replication = call('INFO', 'server'), call('INFO', 'replication')
  if string.find(server, '_mode:cluster', 1, true) and not string.find(hash, '{', 1, true) then
    return redis.error_reply('DLOCK it is a cluster node; use redis+cluster://')
  end
  if not string.find(replication, 'role:master', 1, true) then
    return redis.error_reply('READONLY it is a replica')
  end
  -- A restart changes the first id, and a promotion the second. master_replid would also change
  -- when a first replica attaches, which loses nothing.
  local function id(info, name)
    local _, at = string.find(info, name, 1, true)
    return at and string.sub(info, at + 1, at + 40)
  end
  local run, promotion = id(server, 'run_id:'), id(replication, 'master_replid2:')
  if not (run and promotion) then
    return redis.error_reply('DLOCK its INFO lacks run_id or master_replid2, so a restart or ' ..
      'failover would go unseen; use Redis 6.2 or later, or Valkey')
  end
  local time = call('TIME')
  now = time[1] * 1e6 + time[2]
  counter = stored[2] and read('>d', stored[2]) or 0

  local recovery, strict = read('>dB', args[2], 33)
  local incarnation = run .. ' ' .. promotion
  local current, opens, period, began, written_by =
    string.match(marker or '', '^1 (%d+) (%d+) (%d+) (%a+) (.*)$')
  current, opens = tonumber(current), tonumber(opens)
  local cause
  if not current then
    cause = (epoch > 0 or counter > 0) and 'wiped' or strict == 1 and 'strict' or 'new'
  elseif written_by ~= incarnation then
    cause, recovery = 'replaced', tonumber(period)
  elseif epoch > current or (epoch == current and known > counter) then
    cause = 'rewound'
  elseif epoch > 0 and epoch < current and recovery > tonumber(period) then
    -- A newcomer began this epoch with a shorter period than earlier holders count on.
    cause = 'wiped'
  elseif began == 'new' and epoch ~= current and now < opens + recovery then
    -- A newcomer took the server for a new one, and this client knows or fears better.
    cause = epoch > 0 and 'wiped' or strict == 1 and 'strict' or nil
  end

  if cause then
    counter = math.max(now, counter + 1, known + 1, epoch + 1)
    current, opens = counter, now + (cause == 'new' and 1e6 or recovery)
    marker = string.format('1 %.0f %.0f %.0f %s %s', current, opens, recovery, cause, incarnation)
    call('HSET', hash, 'marker', marker, 'ticket', pack('>d', counter))
  elseif known > counter or not stored[2] then
    counter = math.max(known, now)
    call('HSET', hash, 'ticket', pack('>d', counter))
  end
  epoch, recovering = current, now < opens
end

