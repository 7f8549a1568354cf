//! The stored routines, and the statements that call them.

use crate::backends::sql::batch::{Batch, Step};

/// The script that creates the tables and routines.
pub(super) fn schema() -> String {
    // Arrays would cost a lone caller a quarter of the server's time.
    let slots = |[s, array, each]: [&str; 3]| {
        include_str!("slots.sql").replace("{s}", s).replace("{[]}", array).replace("{each}", each)
    };
    [
        include_str!("schema.sql"),
        &slots(["", "", ""]),
        &slots(["s", "[]", "unnest"]),
        include_str!("queues.sql"),
        include_str!("read.sql"),
        include_str!("transactions.sql"),
        include_str!("call.sql"),
    ]
    .concat()
    .replace("{isolate}\n", include_str!("isolate.sql"))
    .replace("{commit}\n", include_str!("commit.sql"))
}

/// A step's numbers, in the order that the procedures take them.
const NUMBERS: [fn(&Step<'_>) -> i64; 7] = [
    |step| step.op as i64,
    |step| step.mode,
    |step| step.ttl,
    |step| step.lease,
    |step| step.place,
    |step| step.soonest,
    |step| step.depth,
];

/// The call that tries the slots of the keys of `batch`.
pub(super) fn slots(prefix: &str, batch: &Batch<'_>) -> String {
    let arrays = batch.steps.len() != 1;
    let head = ["CALL ", prefix, if arrays { "_slots(" } else { "_slot(" }].concat();
    with_arguments(head, batch, arrays, &NUMBERS[..3])
}

/// The call that reads the queues of the keys of `batch`, having applied its steps if `write`.
pub(super) fn queues(prefix: &str, batch: &Batch<'_>, write: bool) -> String {
    with_arguments(format!("CALL {prefix}_call({write},"), batch, true, &NUMBERS)
}

/// Ends a call with one argument per field of the steps. They hold only digits and hex.
fn with_arguments(
    mut sql: String,
    batch: &Batch<'_>,
    arrays: bool,
    numbers: &[fn(&Step<'_>) -> i64],
) -> String {
    let [open, hex, close] = if arrays { ["$${", r"\\x", "}$$,"] } else { ["$$", r"\x", "$$,"] };
    let mut argument = |push: &dyn Fn(&mut String, &Step<'_>)| {
        sql.push_str(open);
        for step in &batch.steps {
            push(&mut sql, step);
            sql.push(',');
        }
        sql.truncate(sql.trim_end_matches(',').len());
        sql.push_str(close);
    };
    let bytes = |sql: &mut String, data: &[u8]| sql.extend([hex, &hex::encode(data)]);
    argument(&|sql, step| bytes(sql, &step.name));
    argument(&|sql, step| bytes(sql, &step.id.to_be_bytes()));
    argument(&|sql, step| bytes(sql, step.owner.as_bytes()));
    for number in numbers {
        argument(&|sql, step| sql.push_str(itoa::Buffer::new().format(number(step))));
    }
    sql + "NULL)"
}
