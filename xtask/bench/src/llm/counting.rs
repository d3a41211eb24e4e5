//! Prompts whose answers are known. SmolLM2 goes on counting, and in these counts the right token
//! leads by over one logit, which no rounding upsets.

use anyhow::{Result, ensure};

use super::REQUESTS;

/// How many numbers a prompt has.
const GIVEN: usize = 4;

/// A count that starts at this number.
#[derive(Clone, Copy)]
pub struct Count(usize);

impl Count {
    /// One for each request of a run. No two of any runs start with the same number.
    pub fn of_run(run: usize) -> [Self; REQUESTS] {
        std::array::from_fn(|request| Self(301 + 100 * run + request))
    }

    pub fn prompt(self) -> String {
        numbers(self.0, GIVEN).trim_start().into()
    }

    /// The first `tokens` tokens of the count, and the one after them.
    pub fn long_prompt(self, tokens: usize) -> (String, String) {
        let text = numbers(self.0, tokens);
        (text[1..=tokens].into(), text[tokens + 1..][..1].into())
    }

    /// Checks `tokens` tokens of its answer. Each is one character.
    pub fn check(self, answer: &str, tokens: usize) -> Result<()> {
        let expected = &numbers(self.0 + GIVEN, tokens)[..tokens];
        ensure!(answer == expected, "{:?} went on with {answer:?}", self.prompt());
        Ok(())
    }
}

fn numbers(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!(" {number},")).collect()
}
