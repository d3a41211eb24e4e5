//! SentencePiece's BPE as a GGUF file has it: by the scores of the tokens, and without merges.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use tokenizers::{Encoding, Model, OffsetType, Token, Tokenizer};

/// The rank of each token's score. Of two neighbours' merges, that of the higher rank comes first.
pub struct SentencePiece(Vec<usize>);

impl SentencePiece {
    pub fn new(scores: &[f32]) -> Self {
        let mut sorted = scores.to_vec();
        sorted.sort_unstable_by(f32::total_cmp);
        Self(scores.iter().map(|score| sorted.partition_point(|other| other < score)).collect())
    }

    /// Runs the pipeline of `tokenizer`, with this in the place of its model's merges.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        text: &str,
        add_special_tokens: bool,
    ) -> tokenizers::Result<Encoding> {
        let added = tokenizer.get_added_vocabulary();
        let mut pieces = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        pieces.tokenize(|piece| self.tokenize(tokenizer.get_model(), piece.get()))?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::None)?;
        tokenizer.post_process(encoding, None, add_special_tokens)
    }

    fn tokenize(&self, model: &impl Model, text: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for symbol in self.merge(model, text) {
            let token = |id| Token::new(id, String::new(), (0, 0));
            if let Some(id) = model.token_to_id(symbol) {
                tokens.push(token(id));
                continue;
            }
            for byte in symbol.bytes() {
                let id = model.token_to_id(&format!("<0x{byte:02X}>"));
                tokens.push(token(
                    id.ok_or_else(|| format!("the model has no token for {symbol:?}"))?,
                ));
            }
        }
        Ok(tokens)
    }

    /// Joins the characters of `text` for as long as two neighbours make a token: the best first,
    /// and of equals the leftmost.
    fn merge<'a>(&self, model: &impl Model, text: &'a str) -> Vec<&'a str> {
        let is_start = |at| text.is_char_boundary(at);
        // By byte, whether a symbol starts there. The end of the text counts too.
        let mut starts = Vec::from_iter((0..=text.len()).map(is_start));
        let after = |starts: &[bool], at: usize| (at + 1..starts.len()).find(|at| starts[*at]);
        let pair_at = |starts: &[bool], start: usize| {
            let middle = after(starts, start)?;
            let end = after(starts, middle)?;
            let id = model.token_to_id(&text[start..end])?;
            Some((self.0.get(id as usize).copied(), Reverse(start), middle, end))
        };
        let mut pairs: BinaryHeap<_> =
            text.char_indices().filter_map(|(start, _)| pair_at(&starts, start)).collect();
        while let Some((_, Reverse(start), middle, end)) = pairs.pop() {
            // Either symbol may have gone into another since.
            if starts[start] && starts[middle] && starts[end] {
                starts[middle] = false;
                let before = (0..start).rfind(|at| starts[*at]);
                pairs.extend(before.and_then(|before| pair_at(&starts, before)));
                pairs.extend(pair_at(&starts, start));
            }
        }
        let starts = Vec::from_iter((0..starts.len()).filter(|at| starts[*at]));
        starts.windows(2).map(|ends| &text[ends[0]..ends[1]]).collect()
    }
}
