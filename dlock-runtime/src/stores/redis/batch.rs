//! The driver's batches, as calls to shards.

use smallvec::SmallVec;

use super::{
    link::{Call, Outcome, RedisLink},
    script::Op,
};
use crate::store::{Action, Answer, Link, Moment, Request, StoreError, async_trait};

#[async_trait]
impl Link for RedisLink {
    async fn apply(&mut self, batch: &[Request]) -> Result<Vec<Answer>, StoreError> {
        let places = batch.iter().enumerate().map(|(index, request)| {
            let removal = matches!(request.action, Action::Remove { .. });
            (self.site.shard_of(&request.key), !removal, index)
        });
        let mut order: SmallVec<[_; 1]> = places.collect();
        order.sort_by_key(|&(shard, later, _)| (shard, later));
        let ops: SmallVec<[Op; 1]> = order.iter().map(|place| Op::from(&batch[place.2])).collect();
        let mut rest = &ops[..];
        let calls = order.chunk_by(|a, b| a.0 == b.0).map(|places| {
            Call::new(places[0].0, rest.split_off(..places.len()).unwrap_or_default())
        });
        let calls: SmallVec<[_; 1]> = calls.collect();

        let mut answers = vec![Answer::Gone; batch.len()];
        let mut places = order.iter();
        for (call, outcome) in calls.iter().zip(self.run(&calls).await?) {
            let each = match outcome {
                Ok(outcome) if outcome.answers.overdue.is_empty() => outcome.answers.each,
                Ok(outcome) => Box::pin(self.pass_overdue(call, outcome)).await?,
                Err(error) => vec![Answer::Failed(error); call.ops.len()],
            };
            for (answer, place) in each.into_iter().zip(&mut places) {
                answers[place.2] = answer;
            }
        }
        Ok(answers)
    }
}

impl RedisLink {
    /// Has the primary confirmed, so that it may let claims expire, and repeats what they held up.
    async fn pass_overdue(
        &mut self,
        call: &Call<'_>,
        Outcome { mut answers, epoch, now, owner, .. }: Outcome,
    ) -> Result<Vec<Answer>, StoreError> {
        let site = self.site.clone();
        let Some(census) = site.census() else { return Ok(answers.each) };
        let after = census.confirm(call.shard, Moment::now()).await;
        if after.is_some_and(|seat| seat.address == owner) {
            site.shards[call.shard].vouch(epoch, now);
            let ops: Vec<_> =
                answers.overdue.iter().map(|&index| call.ops[index].clone()).collect();
            let again = self.call(call.shard, &ops).await?.answers.each;
            for (&index, answer) in answers.overdue.iter().zip(again) {
                answers.each[index] = answer;
            }
        }
        Ok(answers.each)
    }
}
