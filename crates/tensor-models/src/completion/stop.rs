//! Stop strings, which may span tokens.

/// Passes text on up to the first stop string. What may be the start of one is held back.
#[derive(Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    held: String,
}

impl StopStrings {
    pub fn new(strings: &[String]) -> Self {
        let strings = strings.iter().filter(|it| !it.is_empty()).cloned().collect();
        Self { strings, held: String::new() }
    }

    /// The text that is now known to come before any stop string, and whether one follows it.
    pub fn push(&mut self, piece: &str) -> (String, bool) {
        self.held += piece;
        // The one that is complete first wins, so that how the text was cut makes no difference.
        let found = self.strings.iter().filter_map(|stop| {
            let start = self.held.find(stop)?;
            Some((start + stop.len(), start))
        });
        if let Some((_, start)) = found.min() {
            self.held.truncate(start);
            return (self.flush(), true);
        }
        let certain = certain_length(&self.held, &self.strings);
        (self.held.drain(..certain).collect(), false)
    }

    /// What is held back, for when no text follows.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// The length of `text` without its longest end that is the start of one of `markers`.
pub fn certain_length(text: &str, markers: &[impl AsRef<str>]) -> usize {
    let longest = markers.iter().map(|it| it.as_ref().len()).max().unwrap_or(0);
    let starts_marker = |&at: &usize| {
        text.get(at..).is_some_and(|end| markers.iter().any(|it| it.as_ref().starts_with(end)))
    };
    (text.len().saturating_sub(longest)..text.len()).find(starts_marker).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(stops: &[&str], pieces: &[&str]) -> (Vec<String>, bool) {
        let mut stops = StopStrings::new(&Vec::from_iter(stops.iter().map(ToString::to_string)));
        let mut shown = Vec::new();
        for piece in pieces {
            let (text, has_stopped) = stops.push(piece);
            shown.push(text);
            if has_stopped {
                return (shown, true);
            }
        }
        shown.push(stops.flush());
        (shown, false)
    }

    #[test]
    fn only_what_may_start_a_stop_string_is_held_back() {
        let (shown, has_stopped) = run(&["ENDé", ""], &["a E", "N", "x EN", "D"]);
        assert_eq!(shown, ["a ", "", "ENx ", "", "END"]);
        assert!(!has_stopped);
    }

    #[test]
    fn a_stop_string_ends_the_text_at_one_place_wherever_it_is_cut() {
        let text = "é aaab, abcd then";
        for (stops, expected) in [(&["aab"][..], "é a"), (&["abcd", "bc"], "é aaab, a")] {
            for (cut, _) in text.char_indices() {
                let (shown, has_stopped) = run(stops, &[&text[..cut], &text[cut..]]);
                assert_eq!((shown.concat().as_str(), has_stopped), (expected, true));
            }
        }
    }
}
