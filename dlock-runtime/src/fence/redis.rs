//! Fences in Redis: one script checks them and runs the caller's commands.

use std::{collections::BTreeSet, future::ready};

use once_cell::sync::Lazy;
use redis::{
    Arg, Cmd, ErrorKind, FromRedisValue, Pipeline, RedisFuture, RedisResult, Script, Value,
    aio::ConnectionLike,
};

use super::FORMAT;
use crate::{error::LockError, lease::Lease};

static SCRIPT: Lazy<Script> = Lazy::new(|| Script::new(include_str!("redis.lua")));

/// Lua passes on a little under 8,000 arguments.
const MAX_WORDS: usize = 7900;

impl Lease {
    /// Runs `commands` atomically, unless a newer token has written under one of this lease's keys.
    /// The lock may be on any backend.
    ///
    /// The inner result is what [`Pipeline::query_async`] gives. As in `MULTI`, a command that
    /// fails does not undo the others.
    ///
    /// # Errors
    ///
    /// [`LockError::Lost`] with [`Loss::Fenced`](crate::Loss::Fenced) if a newer token has written;
    /// `Config` if the lease is not exclusive, or a command has over 7,900 words. Then no command
    /// has run.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # use dlock_runtime::Lease;
    /// # async fn write(lease: Lease, mut redis: redis::aio::MultiplexedConnection)
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let mut commands = redis::pipe();
    /// commands.set("stock:7", 41).ignore().incr("sold:7", 1);
    /// let (sold,): (i64,) = lease.fence_redis(&mut redis, &commands).await??;
    /// # Ok(()) }
    /// ```
    pub async fn fence_redis<T: FromRedisValue>(
        &self,
        connection: &mut impl ConnectionLike,
        commands: &Pipeline,
    ) -> Result<RedisResult<T>, LockError> {
        self.check_fenceable()?;
        let config = |reason: String| self.0.subject(0).config(reason);
        let (namespace, mut call) = (self.0.backend.registry.namespace(), SCRIPT.prepare_invoke());
        call.arg(FORMAT).arg(self.0.parts.len());
        for part in &self.0.parts {
            call.key(name(namespace, &part.key)).arg(format!("{:020}", part.token()));
        }
        let (slot, mut declared) = (hash_tag(self.key().as_bytes()), BTreeSet::new());
        for command in commands.cmd_iter() {
            let words = command.args_iter();
            if words.len() > MAX_WORDS {
                return Err(config(format!(
                    "a fenced command has over {MAX_WORDS} words; split it"
                )));
            }
            call.arg(words.len());
            for (place, word) in words.enumerate() {
                let Arg::Simple(word) = word else {
                    return Err(config("a scan can't be fenced; run it by itself".into()));
                };
                call.arg(word);
                // While a slot moves, a cluster holds the script back only for keys it is told of.
                if place > 0 && hash_tag(word) == slot && declared.insert(word) {
                    call.key(word);
                }
            }
        }

        let (part, fence, replies): (usize, Vec<u8>, _) = match call.invoke_async(connection).await
        {
            Ok(reply) => reply,
            Err(error) => return Ok(Err(error)),
        };
        if part == 0 {
            return Ok(commands.query_async(&mut Answered(replies)).await);
        }
        if part <= self.0.parts.len()
            && let Some((format, token)) = parse(&fence)
        {
            self.judge_fence(part - 1, format, token)?;
        }
        Err(config(format!("something else wrote to a key `dlock:{namespace}:fence*`; delete it")))
    }
}

/// The fence of `key`. In a cluster it has the slot of a Redis key of the same name.
fn name(namespace: &str, key: &str) -> String {
    if key.contains(['{', '}']) {
        format!("dlock:{namespace}:fence={key}")
    } else {
        format!("dlock:{namespace}:fence:{{{key}}}")
    }
}

/// A fence's format and token. Another format may have something else in the token's place.
fn parse(fence: &[u8]) -> Option<(i64, u64)> {
    let (format, token) = str::from_utf8(fence).ok()?.split_once(' ')?;
    Some((format.parse().ok()?, token.parse().unwrap_or_default()))
}

/// The part of a Redis key that decides its slot.
fn hash_tag(key: &[u8]) -> &[u8] {
    let inside = key.iter().position(|&byte| byte == b'{').map(|open| &key[open + 1..]);
    let tag = inside.and_then(|rest| Some(&rest[..rest.iter().position(|&byte| byte == b'}')?]));
    tag.filter(|tag| !tag.is_empty()).unwrap_or(key)
}

/// Gives a pipeline the script's replies, since only it knows which it ignores.
struct Answered(Vec<Value>);

impl ConnectionLike for Answered {
    fn req_packed_command<'a>(&'a mut self, _: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(ready(Err((ErrorKind::Client, "only a pipeline can be fenced").into())))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        _offset: usize,
        _count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        let replies = std::mem::take(&mut self.0);
        let replies = if commands.is_transaction() { vec![Value::Array(replies)] } else { replies };
        Box::pin(ready(Ok(replies)))
    }

    fn get_db(&self) -> i64 {
        0
    }
}
