//! The driver's batches, as calls to shards.

use smallvec::SmallVec;

use super::{
    link::{Call, RedisLink},
    script::Op,
};
use crate::store::{Action, Answer, Link, Request, StoreError, async_trait};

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
            let ops = rest.split_off(..places.len()).unwrap_or_default();
            Call { shard: places[0].0, ops, proposal: 0 }
        });
        let calls: SmallVec<[_; 1]> = calls.collect();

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
