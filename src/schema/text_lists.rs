//! Lists in a cell of text, as Python, numpy, JSON and PostgreSQL write them: `['a', 'b c']`, `[1 2]`
//! or `{a,"b c"}`.

use std::borrow::Cow;

/// `None` if the cell is no such list. A null item is `None` too.
pub fn bracketed_items(cell: &str) -> Option<Vec<Option<Cow<'_, str>>>> {
    let inner = (cell.strip_prefix(['[', '{', '('])?).strip_suffix([']', '}', ')'])?;
    // PostgreSQL leaves the other words without quotes where they are text.
    let nulls: &[&str] = match cell.starts_with('{') {
        true => &["NULL"],
        false => &["NULL", "null", "None", "nan", "NaN"],
    };
    // numpy parts its items by spaces, but it quotes text, so only numbers can be parted so.
    let is_spaced = (inner.split_whitespace()).all(|item| item.parse::<f64>().is_ok());
    let ends_item = |letter: char| letter == ',' || is_spaced && letter.is_whitespace();
    let (mut items, mut rest) = (Vec::new(), inner.trim_start());
    while let Some(first) = rest.chars().next() {
        let (item, after) = match first {
            '\'' | '"' => unquoted(rest, first).map(|(item, after)| (Some(item.into()), after))?,
            _ => {
                let (item, after) = rest.split_at(rest.find(ends_item).unwrap_or(rest.len()));
                let kept = (!nulls.contains(&item.trim())).then(|| item.trim().into());
                // numpy shortens a long list so.
                (item != "..." && !item.contains(" ... ")).then_some((kept, after))?
            }
        };
        items.push(item);
        rest = after.trim_start();
        // A colon would follow the key of an object.
        rest = rest
            .strip_prefix(',')
            .or((!rest.starts_with(':')).then_some(rest))?
            .trim_start();
    }
    Some(items)
}

/// The text between the marks at the start, and what follows it.
fn unquoted(text: &str, mark: char) -> Option<(String, &str)> {
    let mut json = serde_json::Deserializer::from_str(text).into_iter();
    if let Some(Ok(item)) = json.next() {
        return Some((item, &text[json.byte_offset()..]));
    }
    let (mut item, mut letters) = (String::new(), text[1..].chars());
    loop {
        match letters.next()? {
            letter if letter == mark => return Some((item, letters.as_str())),
            '\\' => match letters.next()? {
                escaped @ ('\\' | '\'' | '"') => item.push(escaped),
                'n' => item.push('\n'),
                't' => item.push('\t'),
                other => item.extend(['\\', other]),
            },
            letter => item.push(letter),
        }
    }
}
