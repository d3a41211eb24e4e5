//! Chooses the tokens of the next step.

use tensor_core::{Result, Tensor};

use super::Scheduler;
use super::pipeline::Flight;
use crate::engine::pace::Work;
use crate::engine::sequence::Run;
use crate::layer::joined;
use crate::step::{PREFILL_CHUNK, Row, Step};

impl Scheduler<'_> {
    /// The next step with its token ids, unless no sequence can take one now.
    pub(super) fn plan(&mut self) -> Result<Option<Flight>> {
        let decodes = self.decodes();
        let prefills = self.prefills();
        if decodes.is_empty() && prefills.is_empty() {
            return Ok(None);
        }
        let mut ids = self.next_tokens(&decodes)?;
        let prompts = prefills.iter().flat_map(|&(at, len)| {
            let run = &self.running[at];
            run.sequence.text[run.computed..][..len].iter().map(|id| i64::from(*id))
        });
        let prompts = Vec::from_iter(prompts);
        if !prompts.is_empty() {
            ids.push(Tensor::from_slice(&prompts, [prompts.len()], self.model.device())?);
        }

        let id_of = |at: &usize| self.running[*at].id;
        let suspects = match decodes[..] {
            [only] if prefills.is_empty() => vec![id_of(&only)],
            _ => prefills.iter().map(|(at, _)| id_of(at)).collect(),
        };
        let taken = Vec::from_iter(decodes.iter().map(|at| (*at, 1)).chain(prefills));
        let row = |&(at, len): &(usize, usize)| {
            let &Run { computed, is_long, ref blocks, ref sequence, .. } = &self.running[at];
            let blocks = &blocks[..(computed + len).div_ceil(self.limits.block_len)];
            let is_decoding = computed >= sequence.prompt_len && sequence.settings.use_cache;
            Row { position: computed, len, blocks, is_decoding, is_long }
        };
        let mut step = Step::new(self.model.config(), &Vec::from_iter(taken.iter().map(row)));
        step.copies = std::mem::take(&mut self.copies);

        let mut choosers = Vec::new();
        for (at, len) in taken {
            let run = &mut self.running[at];
            run.computed += len;
            self.memory.pool.record(&run.blocks, run.shareable(self.model));
            choosers.push((run.prefill_left() == 0).then_some(run.id));
        }
        self.totals.steps += 1;
        let work = if prompts.is_empty() { Work::Decode } else { Work::Prefill };
        Ok(Some(Flight { step, x: joined(ids, 0)?, stage: 0, choosers, suspects, work }))
    }

    /// The sequences that decode a token. Each stage has its share of them, so that all work at once.
    fn decodes(&self) -> Vec<usize> {
        let decoding = self.running.iter().filter(|run| run.is_decoding()).count();
        let can_go = |at: &usize| {
            let run = &self.running[*at];
            run.is_decoding()
                && run.next.is_some()
                && run.computed < run.blocks.len() * self.limits.block_len
                // A text that becomes long starts again, once its tokens have arrived.
                && self.model.config().is_long(run.computed + 1) == run.is_long
        };
        let share = decoding.div_ceil(self.model.stages.len());
        (0..self.running.len()).filter(can_go).take(share).collect()
    }

    /// The tokens that those sequences take, from where they were chosen.
    fn next_tokens(&mut self, decodes: &[usize]) -> Result<Vec<Tensor>> {
        let next = Vec::from_iter(decodes.iter().filter_map(|at| self.running[*at].next.take()));
        let side_by_side = next.chunk_by(|a, b| a.step == b.step && a.row + 1 == b.row);
        side_by_side.map(|rows| rows[0].ids.narrow(0, rows[0].row, rows.len())).collect()
    }

    /// The sequences that read some of their prompts, and how many tokens. The shortest go first, so
    /// that a long prompt stalls nobody, but the oldest always gets a part.
    fn prefills(&self) -> Vec<(usize, usize)> {
        let is_prefilling = |at: &usize| self.running[*at].prefill_left() > 0;
        let mut order = Vec::from_iter((0..self.running.len()).filter(is_prefilling));
        let oldest = order.first().copied();
        order.sort_by_key(|at| self.running[*at].prefill_left());

        let mut budget = if self.running.len() == 1 { PREFILL_CHUNK } else { self.shared_chunk };
        // A small rest is not worth another pass over the weights.
        let all: usize = order.iter().map(|at| self.running[*at].prefill_left()).sum();
        if all <= PREFILL_CHUNK.min(budget * 3 / 2) {
            budget = all;
        }
        let mut kept_for_oldest =
            oldest.map_or(0, |at| self.running[at].prefill_left().min(budget / 4));
        let mut prefills = Vec::new();
        for at in order {
            if Some(at) == oldest {
                kept_for_oldest = 0;
            }
            let run = &self.running[at];
            let mut len = run.prefill_left().min(budget - kept_for_oldest);
            // A sequence that starts again reads its answer as it was decoded.
            if self.model.config().only_cache_forgets() && run.computed < run.sequence.prompt_len {
                len = len.min(run.sequence.prompt_len - run.computed);
            }
            budget -= len;
            prefills.extend((len > 0).then_some((at, len)));
        }
        prefills
    }
}
