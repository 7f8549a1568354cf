//! Runs the script on whichever servers have the shards, for the driver's batches and for others.

use std::{mem, sync::Arc};

use redis::{ServerError, Value};
use smallvec::SmallVec;

use super::{
    connection::{Connection, refusal},
    reply::Outcome,
    script::Op,
    server::Server,
    settings::{Address, Kind},
    site::Site,
    topology::Seat,
};
use crate::store::{
    Action, Answer, Link, Moment, Request, StoreError, Ticket, async_trait, is_background,
};

/// One run of the script.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) shard: usize,
    /// With none, the call verifies the marker and sweeps.
    pub(super) ops: &'a [Op],
    /// The ticket to give new claims, or 0 for the server's time.
    pub(super) proposal: Ticket,
}

pub(super) type Outcomes = SmallVec<Result<Outcome, StoreError>, 1>;

/// One task's connections to a site. It must be dropped if one of its futures is.
pub(super) struct RedisLink {
    pub(super) site: Arc<Site>,
    servers: Vec<Server>,
    /// Whether its next connection must be a new one.
    fresh: bool,
}

/// A call on its way to a server.
pub(super) struct Attempt<'a> {
    index: usize,
    pub(super) call: Call<'a>,
    pub(super) seat: Seat,
    /// The shard's owner and when it was asked, if it passed the call on to an importing node.
    pub(super) passed_on: Option<(Address, Moment)>,
    /// Whether to send the script's source.
    pub(super) load: bool,
    /// How often it has been made again.
    detours: u8,
    /// Whether the primary was confirmed for it, which is done once.
    is_vouched: bool,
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
        let mut outcomes: SmallVec<_, 1> = calls.iter().map(|_| None).collect();
        let mut todo = SmallVec::<_, 1>::new();
        for (index, &call) in calls.iter().enumerate() {
            let (passed_on, load, detours, is_vouched) = Default::default();
            match self.site.seat(call.shard) {
                Ok(seat) => {
                    todo.push(Attempt { index, call, seat, passed_on, load, detours, is_vouched })
                }
                Err(error) => outcomes[index] = Some(Err(error)),
            }
        }
        while let Some(address) = todo.first().map(|attempt| attempt.seat.address.clone()) {
            let attempts: SmallVec<_, 1>;
            (attempts, todo) = todo.into_iter().partition(|it| it.seat.address == address);
            let (sent, exchanged) = (Moment::now(), self.exchange(&attempts).await);
            let (mut server, replies) = exchanged.inspect_err(|_| self.site.recount())?;
            for (mut attempt, reply) in attempts.into_iter().zip(replies) {
                let (outcome, is_retried) = match reply {
                    Value::ServerError(error) => {
                        let is_retried = Box::pin(self.steer(&mut attempt, &error, sent)).await?;
                        (Err(refusal(&address, &error)), is_retried)
                    }
                    reply => match server.conclude(&self.site, &attempt, sent, reply) {
                        Ok(outcome) if outcome.overdue.is_some() && !attempt.is_vouched => {
                            attempt.is_vouched = Box::pin(self.vouch(&attempt, &outcome)).await;
                            (Ok(outcome), attempt.is_vouched)
                        }
                        outcome => (outcome, false),
                    },
                };
                (outcomes[attempt.index], attempt.detours) = (Some(outcome), attempt.detours + 1);
                todo.extend(is_retried.then_some(attempt));
            }
            self.put_back(server);
        }
        Ok(outcomes.into_iter().flatten().collect())
    }

    /// Runs one call.
    pub(super) async fn call(&mut self, shard: usize, ops: &[Op]) -> Result<Outcome, StoreError> {
        self.run(&[Call { shard, ops, proposal: 0 }]).await?.remove(0)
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
        Ok(Server { connection, markers: vec![None; site.shards.len()] })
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
        attempts: &[Attempt<'_>],
    ) -> Result<(Server, SmallVec<Value, 1>), StoreError> {
        let site = &self.site.clone();
        let Attempt { call, seat: Seat { address, .. }, passed_on, .. } = &attempts[0];
        let exchange = async {
            let mut server = self.take(address).await?;
            attempts.iter().for_each(|attempt| server.push(site, attempt));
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
            error = site.moved(call.shard, address), if passed_on.is_none() => Err(error),
        }
    }

    /// Has the primary confirmed, so that it may let the claims expire that held up an attempt.
    /// Says whether to make that again.
    async fn vouch(&mut self, attempt: &Attempt<'_>, outcome: &Outcome) -> bool {
        let Attempt { call: Call { shard, .. }, seat: Seat { address, .. }, .. } = attempt;
        let (Some(census), Some(time)) = (&self.site.census, outcome.overdue) else { return false };
        let owner = attempt.passed_on.as_ref().map_or(address, |(owner, _)| owner);
        let seat = census.confirm(*shard, Moment::now()).await.filter(|it| it.address == *owner);
        seat.inspect(|_| self.site.shards[*shard].known.lock().vouch(outcome.epoch, time)).is_some()
    }

    /// Changes `attempt` as an error reply asks, and says whether to make it again.
    async fn steer(
        &mut self,
        attempt: &mut Attempt<'_>,
        error: &ServerError,
        sent: Moment,
    ) -> Result<bool, StoreError> {
        let (site, shard, address) =
            (&*self.site, attempt.call.shard, attempt.seat.address.clone());
        let (code, detail) = (error.code(), error.details().unwrap_or_default());
        match (code, site.census.as_ref().filter(|_| site.settings.kind == Kind::Cluster)) {
            _ if attempt.detours >= 4 => return Ok(false),
            ("NOSCRIPT", _) => attempt.load = true,
            ("ASK", Some(census)) => {
                let target = detail.rsplit(' ').next().and_then(|it| address.announced(it));
                let Some(target) = target.filter(|target| census.is_primary(target)) else {
                    census.ask();
                    return Ok(false);
                };
                (attempt.seat.address, attempt.passed_on) = (target, Some((address, sent)));
            }
            ("MOVED", Some(census)) => {
                census.confirm(shard, sent).await;
                let Ok(seat) = site.seat(shard) else { return Ok(false) };
                (attempt.seat, attempt.passed_on) = (seat, None);
            }
            ("ASK" | "MOVED", None) => {
                return Err(address.config("it is a cluster node; use redis+cluster://"));
            }
            // A new connection looks the name up again, which is how a managed service fails over.
            _ if code == "READONLY" || detail.contains("READONLY") => {
                site.recount();
                return Err(address.unavailable("it is a replica, and locks need the primary"));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

#[async_trait]
impl Link for RedisLink {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let places = batch.iter().enumerate().map(|(index, request)| {
            let removal = matches!(request.action, Action::Remove { .. });
            (self.site.shard_of(&request.key), !removal, index)
        });
        let mut order: SmallVec<_, 1> = places.collect();
        order.sort_by_key(|&(shard, later, _)| (shard, later));
        let ops: SmallVec<Op, 1> = order.iter().map(|place| Op::from(&batch[place.2])).collect();
        let mut rest = &ops[..];
        let calls = order.chunk_by(|a, b| a.0 == b.0).map(|places| {
            let ops = rest.split_off(..places.len()).unwrap_or_default();
            Call { shard: places[0].0, ops, proposal: 0 }
        });
        let calls: SmallVec<_, 1> = calls.collect();

        let mut answers = vec![Answer::Gone; batch.len()];
        let mut places = order.iter();
        for (call, outcome) in calls.iter().zip(self.run(&calls).await?) {
            let failed = |error| vec![Answer::Failed(error); call.ops.len()];
            let each = outcome.map_or_else(failed, |outcome| outcome.answers);
            for (answer, place) in each.into_iter().zip(&mut places) {
                answers[place.2] = answer;
            }
        }
        Ok(answers)
    }
}
