//! An upper bound on the memory that a request's JSON takes once it is parsed, found beforehand.
//!
//! Its length says little: `{},` becomes a whole message, and a value in the wrong place is
//! buffered before it is refused. Lists count twice, since they are copied as they grow.

/// In one of the long lists of numbers, and again in the job's.
const NUMBER_BYTES: u64 = 24;
/// In any other list.
const ELEMENT_BYTES: u64 = 80;
const MEMBER_BYTES: u64 = 128;
/// The largest message, or the first allocation of a list or a map.
const CONTAINER_BYTES: u64 = 512;
/// An error's quote spells out a byte that it cannot print, as in `\u{7f}`.
const ESCAPE_BYTES: u64 = 6;
/// serde_json stops at this depth.
const MOST_DEPTH: usize = 128;

/// As it came, as a list, and again in the job.
const ARRAY_COPIES: u64 = 3;

/// Includes the request itself.
pub fn parsed_size(request: &bytes::Bytes) -> u64 {
    let (json, arrays) = hopfeed_proto::split_arrays(request);
    parsed_json_size(json) + arrays.map_or(0, |arrays| ARRAY_COPIES * arrays.len() as u64)
}

fn parsed_json_size(json: &[u8]) -> u64 {
    // The key of each open container, and what an item of it takes.
    let (mut keys, mut prices): (Vec<&[u8]>, Vec<u64>) = Default::default();
    let (mut total, mut longest_quote) = (json.len() as u64, 0);
    let (mut rest, mut last_text): (_, &[u8]) = (json, b"");
    while let [byte, after @ ..] = rest
        && keys.len() <= MOST_DEPTH
    {
        rest = after;
        match byte {
            b',' => total += prices.last().unwrap_or(&0),
            b'"' => {
                (last_text, rest) = split_text(rest);
                let escapes = last_text
                    .iter()
                    .filter(|&&byte| byte >= 0x7f || byte == b'\\');
                let quote = last_text.len() as u64 + ESCAPE_BYTES * escapes.count() as u64;
                longest_quote = longest_quote.max(quote);
                total += last_text.len() as u64;
            }
            b'[' | b'{' => {
                keys.push(std::mem::take(&mut last_text));
                let price = match byte {
                    b'{' => MEMBER_BYTES,
                    _ if is_list_of_numbers(&keys[1..]) => NUMBER_BYTES,
                    _ => ELEMENT_BYTES,
                };
                prices.push(price);
                total += CONTAINER_BYTES + price;
            }
            b']' | b'}' => _ = (keys.pop(), prices.pop()),
            _ => {}
        }
    }
    // Parsing ends at the first error, so only one text is ever quoted.
    total + 2 * longest_quote
}

/// The text up to its closing quote, and what follows that.
fn split_text(json: &[u8]) -> (&[u8], &[u8]) {
    let mut at = 0;
    while let Some(skipped) = json
        .get(at..)
        .and_then(|rest| memchr::memchr2(b'"', b'\\', rest))
    {
        at += skipped;
        if json[at] == b'"' {
            return (&json[..at], &json[at + 1..]);
        }
        at += 2;
    }
    (json, b"")
}

fn is_list_of_numbers(path: &[&[u8]]) -> bool {
    matches!(
        path,
        [b"sample", b"seeds", b"ids" | b"target_ids" | b"targetIds"]
            | [
                b"hottest",
                b"sample",
                b"seeds",
                b"ids" | b"target_ids" | b"targetIds"
            ]
            | [b"sample", b"seeds", b"positions", b"values"]
            | [b"read", b"ids"]
            | [b"numbers"]
    )
}
