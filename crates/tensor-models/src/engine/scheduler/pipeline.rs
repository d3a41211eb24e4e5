//! Queues steps through the stages, so that each device works on another step.
//!
//! A session runs its ops in order, and waits for a tensor that moves to it. So the order of queuing
//! is the schedule: in each tick every step first moves on by a device, and then all are computed.

use futures_util::FutureExt;
use tensor_core::{Result, Tensor};

use super::Scheduler;
use crate::engine::pace::Work;
use crate::engine::sequence::NextToken;
use crate::sampler::{Choices, choose};
use crate::step::Step;

/// A step on its way through the stages.
pub(super) struct Flight {
    pub step: Step,
    /// What the next stage takes, and which that is.
    pub x: Tensor,
    pub stage: usize,
    /// For each row, the run that it chooses a token for. One in the middle of a prompt chooses none.
    pub choosers: Vec<Option<u64>>,
    pub suspects: Vec<u64>,
    pub work: Work,
}

/// A step whose result is on its way.
pub(super) struct Read {
    pub runs: Vec<u64>,
    pub choices: Choices,
    /// The runs that are to blame if it fails: those that read a prompt, or the only one.
    pub suspects: Vec<u64>,
    pub work: Work,
}

impl Scheduler<'_> {
    /// Queues one stage of each step, and starts another. It gives false if there was nothing to do.
    pub(super) fn tick(&mut self) -> Result<bool> {
        let stages = &self.model.stages;
        let had_flights = !self.flights.is_empty();
        for flight in &mut self.flights {
            flight.x = flight.x.to_device(&stages[flight.stage % stages.len()].device)?;
        }
        if let Some(flight) = self.flights.pop_front_if(|flight| flight.stage == stages.len()) {
            self.land(flight)?;
        }
        self.extend_blocks()?;
        self.admit()?;
        if let Some(flight) = self.plan()? {
            self.flights.push_back(flight);
        }
        let has_worked = had_flights || !self.flights.is_empty();
        for Flight { step, x, stage, .. } in &mut self.flights {
            *x = self.model.run_stage(*stage, x.clone(), step, &mut self.memory.cache)?;
            *stage += 1;
        }
        // On one device there is nothing to wait for.
        if let Some(flight) = self.flights.pop_front_if(|_| stages.len() == 1) {
            self.land(flight)?;
        }
        Ok(has_worked)
    }

    /// Queues the head and the sampling of a step that is back on the first device, and their read.
    fn land(&mut self, Flight { x, choosers, suspects, work, .. }: Flight) -> Result<()> {
        self.pace.sent();
        let mut x = x.reshape([choosers.len(), self.model.config().hidden()])?;
        let chooser = |(row, id): (usize, &Option<u64>)| Some((row as u32, self.position((*id)?)?));
        let (rows, places): (Vec<u32>, Vec<usize>) =
            choosers.iter().enumerate().filter_map(chooser).unzip();
        let runs = places.iter().map(|at| self.running[*at].id).collect();
        if rows.is_empty() {
            // The read paces the steps, and brings their errors.
            let read = x.narrow(1, 0, 1)?.to_dtype(tensor_core::DType::F32)?.to_vec_async::<f32>();
            let choices = read.map(|read| read.map(|_| Vec::new())).boxed();
            self.reads.push_back(Read { runs, choices, suspects, work });
            return Ok(());
        }
        if rows.len() < choosers.len() {
            x =
                x.index_select(0, &Tensor::from_slice(&rows, [rows.len()], self.model.device())?)?;
        }
        let samplers = Vec::from_iter(places.iter().map(|at| self.running[*at].sampler()));
        let (ids, choices) = choose(&self.model.head(&x)?, &samplers)?;
        self.last_id += 1;
        for (row, at) in places.into_iter().enumerate() {
            let run = &mut self.running[at];
            run.rules.push(&ids, row)?;
            run.next = Some(NextToken { step: self.last_id, ids: ids.clone(), row });
        }
        self.reads.push_back(Read { runs, choices, suspects, work });
        Ok(())
    }
}
