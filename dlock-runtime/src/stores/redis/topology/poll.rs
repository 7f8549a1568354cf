//! Asks every voter at once, each at its own pace, so that a frozen one holds up no other.

use std::time::Duration;

use foldhash::HashMap;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::{Census, View, cluster, sentinel};
use crate::{
    store::{Moment, StoreError},
    stores::redis::{
        connection::{Connection, timed},
        settings::{Address, Kind},
    },
};

/// The least time between two questions to one voter.
const SPACING: Duration = Duration::from_millis(25);

#[derive(Default)]
struct Peer {
    connection: Option<Connection>,
    /// The round that it was last asked in, and whether it has yet to answer.
    round: u64,
    busy: bool,
    last: Option<(Moment, Result<View, StoreError>)>,
    /// Its last good answer. The voters that it named are still asked while it is down.
    known: Option<View>,
}

impl Peer {
    fn view(&self) -> Option<(Moment, &View)> {
        let (asked, view) = self.last.as_ref()?;
        Some((*asked, view.as_ref().ok()?))
    }
}

impl Census {
    /// Counts the voters whenever [`ask`](Self::ask) is called. Never returns.
    pub(in crate::stores::redis) async fn run(&self) {
        let mut peers: HashMap<Address, Peer> = HashMap::default();
        let mut polls = FuturesUnordered::new();
        let mut round = 1;
        loop {
            Self::forget_departed(&mut peers);
            let wanted = self.wanted(&peers);
            peers.retain(|address, peer| peer.busy || wanted.contains(address));
            for address in wanted {
                let peer = peers.entry(address.clone()).or_default();
                if !peer.busy && peer.round < round {
                    (peer.round, peer.busy) = (round, true);
                    let due = peer.last.as_ref().map_or(Moment(0), |(asked, _)| *asked + SPACING);
                    polls.push(self.poll(address, peer.connection.take(), due));
                }
            }
            self.tally.send_modify(|tally| {
                tally.count(peers.values().filter_map(Peer::view).collect());
                tally.complete = peers.values().all(|peer| peer.last.is_some());
                let results = peers.values().filter_map(|peer| peer.last.as_ref());
                tally.failures =
                    results.filter_map(|(_, view)| view.as_ref().err().cloned()).collect();
            });
            tokio::select! {
                () = self.asked.notified() => round += 1,
                Some((address, asked, result)) = polls.next() => {
                    let peer = peers.entry(address).or_default();
                    let view = result.map(|(connection, view)| {
                        (peer.connection, peer.known) = (Some(connection), Some(view.clone()));
                        view
                    });
                    (peer.busy, peer.last) = (false, Some((asked, view)));
                }
            }
        }
    }

    /// Voters that have been replaced would name each other for ever, so what those that are down
    /// once said is dropped as soon as two that answer know better.
    fn forget_departed(peers: &mut HashMap<Address, Peer>) {
        let views: Vec<_> = peers.values().filter_map(Peer::view).collect();
        let named = |address: &Address| {
            views.iter().any(|(_, view)| view.others.iter().any(|(_, other)| other == address))
        };
        let down = peers.iter().filter(|(_, peer)| peer.view().is_none());
        let departed: Vec<_> = down
            .map(|(address, _)| address)
            .filter(|it| views.len() > 1 && !named(it))
            .cloned()
            .collect();
        for address in departed {
            peers.entry(address).and_modify(|peer| peer.known = None);
        }
    }

    /// The URL's servers, and the voters that none of those is. A cluster needs the former only to
    /// find the latter.
    fn wanted(&self, peers: &HashMap<Address, Peer>) -> Vec<Address> {
        let others = peers.values().flat_map(|peer| &peer.known).flat_map(|view| &view.others);
        let mut wanted: Vec<_> = others.map(|(id, address)| (Some(id), address)).collect();
        let seeds = &self.settings.hosts;
        if self.settings.kind != Kind::Cluster {
            let id = |seed| peers.get(seed)?.view()?.1.voter.as_ref();
            wanted.retain(|(other, _)| seeds.iter().all(|seed| id(seed) != *other));
        } else if !wanted.is_empty() && !self.tally.borrow().older_than(Duration::from_secs(3)) {
            return wanted.into_iter().map(|(_, address)| address.clone()).collect();
        }
        wanted.into_iter().map(|(_, address)| address).chain(seeds).cloned().collect()
    }

    async fn poll(
        &self,
        address: Address,
        connection: Option<Connection>,
        due: Moment,
    ) -> (Address, Moment, Result<(Connection, View), StoreError>) {
        if due > Moment::now() {
            tokio::time::sleep(due.since(Moment::now())).await;
        }
        let (settings, asked) = (&*self.settings, Moment::now());
        let result = timed(&address, settings, async {
            let mut connection = match (connection, &settings.kind) {
                (Some(connection), _) => connection,
                (None, Kind::Sentinel { .. }) => sentinel::open(&address, settings).await?,
                (None, _) => Connection::open(&address, settings).await?,
            };
            let view = match &settings.kind {
                Kind::Sentinel { service } => {
                    sentinel::view(&mut connection, service, settings.hosts.len()).await?
                }
                _ => cluster::view(&mut connection).await?,
            };
            Ok((connection, view))
        })
        .await;
        (address, asked, result)
    }
}
