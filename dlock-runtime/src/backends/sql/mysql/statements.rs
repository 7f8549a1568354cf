//! Builds the message for a batch.

use std::collections::BTreeMap;

use super::{
    SCRIPTS,
    sql::{Sql, Template},
};
use crate::backends::sql::{
    Tables,
    batch::{Batch, Op, Step},
};

/// Leaves room in the 4 MiB packet that `diagnose.sql` asks for.
const LONGEST_UPDATE: usize = 3 << 20;

/// The `.sql` files, with one backend's table names.
pub(super) struct Statements {
    take: Template,
    take_one: Template,
    free: Template,
    take_and_free: Template,
    slots: Template,
    /// Each statement, after the [kinds](kind) of step that it is for, if it is not for all.
    queues: Vec<(Option<String>, Template)>,
    ends: Template,
    front: Template,
}

impl Statements {
    pub(super) fn new(tables: &Tables) -> Self {
        let template = |script| Template::new(&tables.compact(script));
        let queues = tables.compact(include_str!("queues.sql"));
        let queues = queues.split_inclusive(';').map(|text| match text.split_once("*/") {
            Some((kinds, statement)) => (Some(kinds.to_owned()), Template::new(statement)),
            None => (None, Template::new(text)),
        });
        Self {
            take: template(include_str!("take.sql")),
            take_one: template(include_str!("take_one.sql")),
            free: template(include_str!("free.sql")),
            take_and_free: template(include_str!("take_and_free.sql")),
            slots: template(include_str!("slots.sql")),
            queues: queues.collect(),
            ends: template(include_str!("ends.sql")),
            front: template(include_str!("front.sql")),
        }
    }

    /// One `UPDATE` that matches a row per step that it serves, if `batch` only appends and removes.
    pub(super) fn update(&self, batch: &Batch<'_>) -> Option<Sql> {
        let (taken, freed): (Vec<_>, Vec<_>) = batch.steps.iter().partition(|s| s.op == Op::Append);
        let template = match (taken.is_empty(), freed.is_empty()) {
            _ if freed.iter().any(|step| step.op != Op::Remove) => return None,
            (true, _) => &self.free,
            (false, true) => &self.take,
            (false, false) => &self.take_and_free,
        };
        let sql = take_and_free(Sql::default(), template, &taken, &freed);
        (sql.text.len() <= LONGEST_UPDATE).then_some(sql)
    }

    /// Writes to `sql` the one statement for an append or a removal that is a batch by itself.
    pub(super) fn lone(&self, sql: Sql, step: &Step<'_>) -> Sql {
        match step.op {
            Op::Append => take_and_free(sql, &self.take_one, &[step], &[]),
            _ => take_and_free(sql, &self.free, &[], &[step]),
        }
    }

    pub(super) fn slots(&self, batch: &Batch<'_>) -> Sql {
        // The steps, by the lease that their slots must end up with.
        let mut leases = BTreeMap::<Option<i64>, Vec<_>>::new();
        for step in &batch.steps {
            leases.entry((step.op != Op::Remove).then_some(step.ttl)).or_default().push(step);
        }
        let mut sql = Sql::default();
        sql.fill(&self.slots, |sql, hole| match hole {
            "values" => sql.list(",", &batch.steps, |sql, step| {
                sql.text("(").name(step).text(",").id(step);
                match step.op {
                    Op::Append => {
                        sql.text(",@now+").number(step.ttl).text(",").number(step.mode).text(",")
                    }
                    Op::Extend => sql.text(",-@now-").number(step.ttl).text(",0,"),
                    _ => sql.text(",0,0,"),
                };
                sql.bytes(step.owner.as_bytes()).text(")")
            }),
            _ => sql.list(" OR ", &leases, |sql, (lease, steps)| {
                sql.text("name IN (").list(",", steps.iter().copied(), Sql::name);
                match lease {
                    Some(ttl) => sql.text(") AND expires >= @now + ").number(*ttl),
                    None => sql.text(") AND expires <= @now"),
                }
            }),
        });
        sql
    }

    pub(super) fn queues(&self, batch: &Batch<'_>) -> Sql {
        let keys = || batch.steps.chunk_by(|a, b| a.name == b.name).zip(0..);
        let mut sql = Sql::default();
        for (kinds, statement) in &self.queues {
            // The steps that the statement is for, each with the number of its key.
            let steps: Vec<_> = keys()
                .flat_map(|(key, n)| key.iter().map(move |step| (step, n)))
                .filter(|(step, _)| kinds.as_ref().is_none_or(|kinds| kinds.contains(kind(step))))
                .collect();
            // An empty batch shows whether the server can run the statements.
            let has_rows = statement.has("values") || statement.has("appended");
            if steps.is_empty() && (has_rows || !batch.steps.is_empty()) {
                continue;
            }
            let by_id = |value: fn(&Step<'_>) -> i64| {
                steps.iter().map(move |(step, _)| (step.id.to_be_bytes(), value(step)))
            };
            sql.fill(statement, |sql, hole| match hole {
                "bind" => keys().fold(sql, |sql, (key, n)| {
                    sql.text("@k").number(n).text("=").name(&key[0]).text(",")
                }),
                "values" => {
                    sql.list(",", keys(), |sql, (_, n)| sql.text("(@k").number(n).text(",0)"))
                }
                "names" => sql.list(",", keys(), |sql, (_, n)| sql.text("@k").number(n)),
                "soonest" => sql.number(keys().map(|(key, _)| key[0].soonest).min().unwrap_or(0)),
                "ids" => sql.list(",", &steps, |sql, (step, _)| sql.id(step)),
                "lease" => sql.lookup("id", by_id(|step| step.lease), Sql::number),
                "ticket" => sql.lookup("id", by_id(|step| step.place), Sql::number),
                "ends" => steps.iter().filter(|(step, _)| step.place == 1).fold(sql, |sql, it| {
                    sql.fill(&self.ends, |sql, hole| match hole {
                        "n" => sql.number(it.1),
                        _ => sql.id(it.0),
                    })
                }),
                _ => sql.list(",", &steps, |sql, &(step, n)| sql.claim(step, n)),
            });
        }
        self.fronts(sql, batch)
    }

    pub(super) fn read(&self, batch: &Batch<'_>) -> Sql {
        self.fronts(Sql::of(format!("SELECT {};", SCRIPTS.now)), batch)
    }

    /// One query per key, since only a constant `LIMIT` stops MySQL reading a whole queue.
    fn fronts(&self, mut sql: Sql, batch: &Batch<'_>) -> Sql {
        let mut separator = "";
        for (step, n) in batch.steps.iter().zip(1..).filter(|(step, _)| step.depth > 0) {
            sql.text(separator).fill(&self.front, |sql, hole| match hole {
                "n" => sql.number(n),
                "depth" => sql.number(step.depth),
                _ => sql.name(step),
            });
            separator = " UNION ALL ";
        }
        sql
    }
}

/// What `queues.sql` calls a step.
fn kind(step: &Step<'_>) -> &'static str {
    match step.op {
        Op::Pass => "pass",
        Op::Append if step.lease == 0 => "try",
        Op::Append => "append",
        Op::Extend => "extend",
        Op::Remove => "remove",
        Op::Keep => "keep",
        Op::Revoke => "revoke",
    }
}

fn take_and_free(
    mut sql: Sql,
    template: &Template,
    taken: &[&Step<'_>],
    freed: &[&Step<'_>],
) -> Sql {
    let named = || taken.iter().map(|step| (&step.name, step));
    sql.fill(template, |sql, hole| match hole {
        "taken" => sql.list(",", taken.iter().copied(), Sql::name),
        "freed" => sql.list(",", freed.iter().copied(), Sql::name),
        "ids" => sql.list(",", freed.iter().copied(), Sql::id),
        "id" => sql.lookup("name", named().map(|(name, step)| (name, step.id)), |sql, id| {
            sql.bytes(&id.to_be_bytes())
        }),
        "owner" => {
            sql.lookup("name", named().map(|(name, s)| (name, s.owner.as_bytes())), Sql::bytes)
        }
        "mode" => sql.lookup("name", named().map(|(name, step)| (name, step.mode)), Sql::number),
        _ => sql.lookup("name", named().map(|(name, step)| (name, step.ttl)), Sql::number),
    });
    sql
}

impl Sql {
    fn name(&mut self, step: &Step<'_>) -> &mut Self {
        self.bytes(&step.name)
    }

    fn id(&mut self, step: &Step<'_>) -> &mut Self {
        self.bytes(&step.id.to_be_bytes())
    }

    /// The row of claims for an append to key number `n`, in terms of what `ends.sql` has found.
    fn claim(&mut self, step: &Step<'_>, n: i64) -> &mut Self {
        self.text("(").id(step).text(",@k").number(n);
        self.text(",@t").number(n).text("+").number(step.place);
        self.text(",@now+IF(id=@f").number(n).text(",").number(step.ttl);
        self.text(",").number(step.lease).text("),").number(step.mode);
        self.text(",0,").bytes(step.owner.as_bytes()).text(")")
    }
}
