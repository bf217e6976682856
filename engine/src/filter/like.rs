//! The patterns of `LIKE`.

pub struct Pattern(Vec<Part>);

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Char(char),
    AnyOne,
    AnyMany,
}

impl Pattern {
    /// `None` if `escape` is followed by anything but `%`, `_` or itself.
    pub fn new(text: &str, escape: Option<char>) -> Option<Self> {
        let (mut chars, mut parts) = (text.chars(), Vec::new());
        while let Some(c) = chars.next() {
            parts.push(match c {
                _ if Some(c) == escape => {
                    Part::Char(chars.next().filter(|&next| ['%', '_', c].contains(&next))?)
                }
                '%' => Part::AnyMany,
                '_' => Part::AnyOne,
                _ => Part::Char(c),
            });
        }
        Some(Self(parts))
    }

    /// Only the last `%` is ever tried again, so it takes at most the product of the two lengths.
    pub fn matches(&self, text: &str) -> bool {
        let (mut parts, mut text) = (&self.0[..], text.chars());
        let mut again = None;
        loop {
            if let [Part::AnyMany, rest @ ..] = parts {
                (parts, again) = (rest, Some((rest, text.clone())));
                continue;
            }
            match (parts, text.next()) {
                ([], None) => return true,
                ([part, rest @ ..], Some(c)) if [Part::AnyOne, Part::Char(c)].contains(part) => parts = rest,
                _ => {
                    let Some((rest, from)) = &mut again else { return false };
                    if from.next().is_none() {
                        return false;
                    }
                    (parts, text) = (rest, from.clone());
                }
            }
        }
    }
}
