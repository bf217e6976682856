//! W3C trace context, carried in a message's properties.

use popq_protocol::{limits, wire};

pub const PROPERTY: &str = "traceparent";

tokio::task_local! {
    /// That of the job whose handler is running.
    pub static CURRENT: String;
}

/// The message's `traceparent`, if it is well formed.
pub fn parent(message: &wire::Message) -> Option<&str> {
    let value = message.properties.get(PROPERTY)?;
    let is_hex = |part: &str, digits| {
        part.len() == digits && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |part: &str, digits| is_hex(part, digits) && part.bytes().any(|byte| byte != b'0');
    let mut parts = value.split('-');
    let (version, trace, span, flags) = (parts.next()?, parts.next()?, parts.next()?, parts.next()?);
    // Later versions may add parts.
    let known = is_hex(version, 2) && version != "ff" && (version != "00" || parts.next().is_none());
    (known
        && value.bytes().all(|byte| byte.is_ascii_graphic())
        && is_id(trace, 32)
        && is_id(span, 16)
        && is_hex(flags, 2))
    .then_some(value)
}

/// Passes a trace on, unless the message has one of its own or no room for it.
pub fn pass_on(parent: &str, message: &mut wire::Message) {
    if !message.properties.contains_key(PROPERTY) {
        message.properties.insert(PROPERTY.to_owned(), parent.to_owned());
        if limits::message(&message.view(), usize::MAX, u64::MAX).is_err() {
            message.properties.remove(PROPERTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_parent_counts() {
        let (trace, span) = ("a".repeat(32), "1".repeat(16));
        let valid = |value: String| {
            parent(&wire::Message { properties: [(PROPERTY.into(), value)].into(), ..Default::default() })
                .is_some()
        };
        assert!(valid(format!("00-{trace}-{span}-01")) && valid(format!("01-{trace}-{span}-00-more")));
        for bad in [
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{trace}-{:016}-01", 0),
            format!("01-{trace}-{span}-01-\0"),
            "\n".into(),
        ] {
            assert!(!valid(bad));
        }
    }
}
