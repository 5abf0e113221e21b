//! What a user says about how a text table is written. The first rows show the rest.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default)]
pub struct Syntax {
    pub delimiter: Option<Delimiter>,
    pub quote: Option<Quote>,
    /// Whether a line that starts with `#` or `%` is a comment.
    pub comments: Option<bool>,
}

/// A space stands for any run of spaces and tabs.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Delimiter(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Quote {
    None,
    /// Within quotes the mark is written twice, as RFC 4180 has it.
    Doubled(u8),
    /// Within quotes the mark follows a backslash, as Spark writes it.
    Escaped(u8),
}

impl Syntax {
    pub fn new(
        delimiter: &Option<Delimiter>,
        quote: Option<Quote>,
        comments: Option<bool>,
    ) -> Self {
        Self {
            delimiter: delimiter.clone(),
            quote,
            comments,
        }
    }

    pub fn or(self, other: &Self) -> Self {
        Self {
            delimiter: self.delimiter.or_else(|| other.delimiter.clone()),
            quote: self.quote.or(other.quote),
            comments: self.comments.or(other.comments),
        }
    }
}

impl Quote {
    pub fn mark(self) -> Option<u8> {
        match self {
            Self::None => None,
            Self::Doubled(mark) | Self::Escaped(mark) => Some(mark),
        }
    }
}

impl FromStr for Delimiter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "tab" | "\\t" => Ok(Self("\t".into())),
            "space" => Ok(Self(" ".into())),
            _ if text.is_empty()
                || text.contains(['\n', '\r', '\0', '"'])
                || text.len() > 1 && text.contains(char::is_alphabetic) =>
            {
                Err("a delimiter is `tab`, `space`, or the characters themselves, such as ; or ::")
            }
            _ => Ok(Self(text.into())),
        }
    }
}

impl FromStr for Quote {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match *text.as_bytes() {
            [] | [b'n', b'o', b'n', b'e'] => Ok(Self::None),
            [mark] if mark.is_ascii_punctuation() => Ok(Self::Doubled(mark)),
            [b'\\', mark] if mark.is_ascii_punctuation() => Ok(Self::Escaped(mark)),
            _ => Err("a quote is `none`, one mark such as \", or \\\" if a backslash escapes it"),
        }
    }
}

impl TryFrom<String> for Delimiter {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl TryFrom<String> for Quote {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Quote> for String {
    fn from(quote: Quote) -> Self {
        match quote {
            Quote::None => "none".into(),
            Quote::Doubled(mark) => char::from(mark).into(),
            Quote::Escaped(mark) => format!("\\{}", char::from(mark)),
        }
    }
}
