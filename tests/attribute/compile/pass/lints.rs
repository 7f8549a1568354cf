//! Lints say what they would without the attribute. An `allow` in the expansion would be an error
//! under `forbid`, and a warning that it hid would leave an `expect` unfulfilled.
#![deny(warnings)]

use locks::{distributed_lock, Lease, LockError};

type Result<T = ()> = std::result::Result<T, LockError>;

#[forbid(unreachable_code, unreachable_patterns, unused_braces, unused_mut, unused_variables)]
mod forbidden {
    use super::*;

    #[distributed_lock(key = "k", on_error = drop)]
    pub async fn empty() {}

    #[distributed_lock(key = "k", on_busy = panic!("busy"))]
    pub async fn diverging() -> Result { todo!() }

    #[distributed_lock(key = "k", leader = true, on_error = |error| panic!("{error}"))]
    pub async fn uninhabited() -> std::convert::Infallible { std::future::pending().await }

    #[distributed_lock(key = "k", leader = true)]
    pub async fn only_fails() -> Result<!> { std::future::pending().await }

    #[distributed_lock(key = "{a}:{id}", on_busy = Ok(c))]
    pub async fn parts((a, mut b, c): (u8, u8, u8), id: u8, mut sum: u8) -> Result<u8> {
        b += 1;
        sum += b;
        Ok(sum)
    }

    #[derive(Clone)]
    pub struct Counter(pub u8);

    impl Counter {
        #[distributed_lock(key = "k", leader = true)]
        pub async fn bump(mut self) -> Result<u8> {
            self.0 += 1;
            Ok(self.0)
        }
    }
}

#[forbid(unused_variables)]
#[async_trait::async_trait]
trait Job {
    #[distributed_lock(key = "{id}:{a}")]
    async fn run(&self, id: u8, (a, _): (u8, u8)) -> Result { Ok(()) }
}

impl Job for forbidden::Counter {}

#[distributed_lock(key = "order:{id}:{count}", permits = u32::from(Limit))]
async fn expected(
    #[expect(unused_variables)] order: u8,
    #[expect(unused_mut)] mut id: u8,
    #[expect(unused_variables)] (count, spare): (u8, u8),
    #[expect(non_snake_case)] Limit: u8,
    #[cfg_attr(all(), expect(unused_variables))] conditional: u8,
    #[expect(unused_variables)] #[lease] lease: Lease,
) -> Result<u8> {
    Ok(id)
}

#[distributed_lock(key = "k")]
#[expect(unreachable_code, unused_assignments)]
async fn dead_code_in_the_body(mut id: u8) -> Result<u8> {
    id = 1;
    return Ok(id);
    Ok(0)
}

#[distributed_lock(key = "k", leader = true)]
#[expect(unused_braces)]
async fn braces_in_the_body(#[expect(unused_variables)] name: String) -> Result<u8> {
    Ok({ 1 })
}

fn main() {
    use forbidden::*;

    drop((empty(), diverging(), uninhabited(), parts((1, 2, 3), 4, 5)));
    drop((Counter(0).bump(), Counter(0).run(1, (2, 3))));
    drop((expected(1, 2, (3, 4), 5, 6), dead_code_in_the_body(0), braces_in_the_body("".into())));
}
