//! Runs the script on whichever servers have the shards.

use std::{collections::VecDeque, mem, sync::Arc};

use redis::{Cmd, FromRedisValue, ServerError, Value};
use smallvec::SmallVec;

use super::{
    connection::{Connection, about, convert, garbled, refusal},
    reply::Answers,
    script::Op,
    server::Server,
    settings::{Address, Kind},
    site::Site,
    topology::Seat,
};
use crate::store::{Moment, StoreError, Ticket, is_background};

/// One run of the script.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) shard: usize,
    /// With none, the call verifies the marker and sweeps.
    pub(super) ops: &'a [Op],
    /// The ticket to give new claims, or 0 for the server's time.
    pub(super) proposal: Ticket,
}

impl<'a> Call<'a> {
    pub(super) fn new(shard: usize, ops: &'a [Op]) -> Self {
        Self { shard, ops, proposal: 0 }
    }
}

/// What a [`Call`] did.
pub(super) struct Outcome {
    pub(super) answers: Answers,
    /// The server that was asked first.
    pub(super) owner: Address,
    pub(super) epoch: u64,
    /// The server's time, if an answer is overdue.
    pub(super) now: u64,
    /// Why the shard grants nothing, and whether that is only because it is new.
    pub(super) recovering: Option<(StoreError, bool)>,
}

pub(super) type Outcomes = SmallVec<[Result<Outcome, StoreError>; 1]>;

/// One task's connections to a site. It must be dropped if one of its futures is.
pub(super) struct RedisLink {
    pub(super) site: Arc<Site>,
    servers: Vec<Server>,
    /// Whether its next connection must be a new one.
    fresh: bool,
}

/// A call on its way to a server.
pub(super) struct Attempt {
    call: usize,
    pub(super) seat: Seat,
    /// The shard's owner and when it was asked, if it passed the call on to an importing node.
    pub(super) passed_on: Option<(Address, Moment)>,
    /// Whether to send the script's source.
    pub(super) load: bool,
    detours: u8,
}

impl RedisLink {
    pub(super) fn new(site: Arc<Site>) -> Self {
        Self { site, servers: Vec::new(), fresh: false }
    }

    /// A link that does not rely on the site's shared connection, and replaces it.
    pub(super) fn fresh(site: Arc<Site>) -> Self {
        Self { fresh: true, ..Self::new(site) }
    }

    /// Runs `calls`, pipelined per server. `Err` means that a server is broken or deposed.
    pub(super) async fn run(&mut self, calls: &[Call<'_>]) -> Result<Outcomes, StoreError> {
        let mut outcomes: SmallVec<[_; 1]> = calls.iter().map(|_| None).collect();
        let mut todo = VecDeque::with_capacity(calls.len());
        for (call, Call { shard, .. }) in calls.iter().enumerate() {
            match self.site.seat(*shard) {
                Ok(seat) => {
                    todo.push_back(Attempt {
                        call,
                        seat,
                        passed_on: None,
                        load: false,
                        detours: 0,
                    });
                }
                Err(error) => outcomes[call] = Some(Err(error)),
            }
        }
        while let Some(first) = todo.pop_front() {
            let mut attempts: SmallVec<[Attempt; 1]> = SmallVec::from_buf([first]);
            for _ in 0..todo.len() {
                match todo.pop_front() {
                    Some(next) if next.seat.address == attempts[0].seat.address => {
                        attempts.push(next);
                    }
                    other => todo.extend(other),
                }
            }
            let sent = Moment::now();
            let (mut server, replies) =
                self.exchange(calls, &attempts).await.inspect_err(|_| {
                    self.site.census().inspect(|census| census.ask());
                })?;
            for (mut attempt, reply) in attempts.into_iter().zip(replies) {
                let call = &calls[attempt.call];
                let outcome = match reply {
                    Value::ServerError(error) => {
                        let address = &server.connection.address;
                        if Box::pin(self.steer(&mut attempt, call.shard, &error, sent)).await? {
                            todo.push_back(attempt);
                            continue;
                        }
                        Err(refusal(address, &error))
                    }
                    reply => server.conclude(&self.site, call, &attempt, sent, reply),
                };
                outcomes[attempt.call] = Some(outcome);
            }
            self.put_back(server);
        }
        Ok(outcomes.into_iter().flatten().collect())
    }

    /// Runs one call.
    pub(super) async fn call(&mut self, shard: usize, ops: &[Op]) -> Result<Outcome, StoreError> {
        self.run(&[Call::new(shard, ops)]).await?.remove(0)
    }

    /// Runs a command other than the script on `address`, or where that is moving its key to.
    pub(super) async fn plain<T: FromRedisValue>(
        &mut self,
        address: &Address,
        command: &Cmd,
    ) -> Result<T, StoreError> {
        let mut server = self.take(address).await?;
        server.connection.push(command);
        let mut reply = server.connection.receive().await?;
        if let Value::ServerError(error) = &reply
            && error.code() == "ASK"
        {
            let target = importer(error, address)?;
            server = self.take(&target).await?;
            server.connection.ask::<()>(&redis::cmd("ASKING")).await?;
            server.connection.push(command);
            reply = server.connection.receive().await?;
        }
        self.put_back(server);
        convert(address, reply)
    }

    async fn take(&mut self, address: &Address) -> Result<Server, StoreError> {
        let Self { site, servers, fresh } = self;
        if let Some(at) = servers.iter().position(|server| server.connection.address == *address) {
            return Ok(servers.swap_remove(at));
        }
        if is_background()
            && !*fresh
            && let Some(server) = site.shared.lock().remove(address)
        {
            return Ok(server);
        }
        // Boxed, to keep the future of every batch small.
        let connection = Box::pin(Connection::open(address, &site.settings)).await?;
        Ok(Server::new(connection, site))
    }

    fn put_back(&mut self, server: Server) {
        if is_background() {
            let (mut shared, address) = (self.site.shared.lock(), &server.connection.address);
            if mem::take(&mut self.fresh) || !shared.contains_key(address) {
                shared.insert(address.clone(), server);
                return;
            }
        }
        self.servers.push(server);
    }

    /// Sends `attempts`, which share a server, and reads the replies. Gives up on a server as soon
    /// as it has been replaced, since a frozen one would otherwise use up the deadline.
    async fn exchange(
        &mut self,
        calls: &[Call<'_>],
        attempts: &[Attempt],
    ) -> Result<(Server, SmallVec<[Value; 1]>), StoreError> {
        let site = &self.site.clone();
        let Attempt { call, seat: Seat { address, .. }, passed_on, .. } = &attempts[0];
        let exchange = async {
            let mut server = self.take(address).await?;
            for attempt in attempts {
                server.push(site, &calls[attempt.call], attempt);
            }
            let mut replies = SmallVec::new();
            for attempt in attempts {
                if attempt.passed_on.is_some() {
                    server.connection.expect::<()>().await?;
                }
                replies.push(server.connection.receive().await?);
            }
            Ok((server, replies))
        };
        tokio::select! {
            biased;
            replies = exchange => replies,
            error = site.moved(calls[*call].shard, address), if passed_on.is_none() => Err(error),
        }
    }

    /// Changes `attempt` as an error reply asks, and says whether to make it again.
    async fn steer(
        &mut self,
        attempt: &mut Attempt,
        shard: usize,
        error: &ServerError,
        sent: Moment,
    ) -> Result<bool, StoreError> {
        let site = &*self.site;
        let address = attempt.seat.address.clone();
        let (code, detail) = (error.code(), error.details().unwrap_or_default());
        attempt.detours += 1;
        match (code, site.census().filter(|_| site.settings.kind == Kind::Cluster)) {
            _ if attempt.detours > 4 => return Ok(false),
            ("NOSCRIPT", _) => attempt.load = true,
            ("ASK", Some(census)) => {
                let target = importer(error, &address)?;
                if !census.is_primary(&target) {
                    census.ask();
                    return Ok(false);
                }
                (attempt.seat.address, attempt.passed_on) = (target, Some((address, sent)));
            }
            ("MOVED", Some(census)) => {
                census.confirm(shard, sent).await;
                let Ok(seat) = site.seat(shard) else { return Ok(false) };
                (attempt.seat, attempt.passed_on) = (seat, None);
            }
            ("ASK" | "MOVED", None) => {
                let why = "it is a cluster node; use redis+cluster://";
                return Err(StoreError::config(about(&address, why)));
            }
            // A new connection looks the name up again, which is how a managed service fails over.
            _ if code == "READONLY" || detail.contains("READONLY") => {
                site.census().inspect(|census| census.ask());
                let why = "it is a replica, and locks need the primary";
                return Err(StoreError::unavailable(about(&address, why)));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// The node that an `ASK` from `origin` names.
fn importer(error: &ServerError, origin: &Address) -> Result<Address, StoreError> {
    let target = error.details().and_then(|details| details.rsplit(' ').next());
    target.and_then(|target| Address::announced(target, origin)).ok_or_else(|| garbled(origin))
}
