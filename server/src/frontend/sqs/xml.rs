//! The query protocol's answers, from what the JSON protocol would give.

use std::fmt::Write;

use serde_json::Value;

use super::message::is_allowed;

const HEAD: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const NAMESPACE: &str = "http://queue.amazonaws.com/doc/2012-11-05/";

pub fn result(action: &str, output: &Value, id: &str) -> String {
    let mut xml = format!(r#"{HEAD}<{action}Response xmlns="{NAMESPACE}">"#);
    element(&mut xml, action, &format!("{action}Result"), output);
    xml + &format!("<ResponseMetadata><RequestId>{id}</RequestId></ResponseMetadata></{action}Response>")
}

pub fn error(fault: &str, code: &str, message: &str, id: &str) -> String {
    let mut xml = format!(r#"{HEAD}<ErrorResponse xmlns="{NAMESPACE}">"#);
    xml.push_str("<Error>");
    for (name, text) in [("Type", fault), ("Code", code), ("Message", message)] {
        element(&mut xml, "", name, &text.into());
    }
    xml + &format!("</Error><RequestId>{id}</RequestId></ErrorResponse>")
}

/// Users' text is only ever a value or a map's key, so no name needs escaping.
fn element(xml: &mut String, action: &str, name: &str, value: &Value) {
    let _ = write!(xml, "<{name}>");
    match value {
        Value::Object(fields) => fields.iter().for_each(|(name, value)| field(xml, action, name, value)),
        Value::String(text) => escape(xml, text),
        other => _ = write!(xml, "{other}"),
    }
    let _ = write!(xml, "</{name}>");
}

fn field(xml: &mut String, action: &str, name: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::Array(items) => {
            let each = match name {
                "Messages" => "Message".into(),
                "QueueUrls" | "queueUrls" => "QueueUrl".into(),
                "Failed" => "BatchResultErrorEntry".into(),
                _ => format!("{action}ResultEntry"),
            };
            items.iter().for_each(|item| element(xml, action, &each, item));
        }
        Value::Object(entries) if matches!(name, "Attributes" | "MessageAttributes" | "Tags") => {
            let (each, key) = (name.trim_end_matches('s'), if name == "Tags" { "Key" } else { "Name" });
            for (text, value) in entries {
                let _ = write!(xml, "<{each}>");
                element(xml, action, key, &text.as_str().into());
                element(xml, action, "Value", value);
                let _ = write!(xml, "</{each}>");
            }
        }
        _ => element(xml, action, name, value),
    }
}

fn escape(xml: &mut String, text: &str) {
    for c in text.chars() {
        match c {
            '<' => xml.push_str("&lt;"),
            '>' => xml.push_str("&gt;"),
            '&' => xml.push_str("&amp;"),
            // A parser would make it a line feed.
            '\r' => xml.push_str("&#xD;"),
            _ => xml.push(if is_allowed(c) { c } else { char::REPLACEMENT_CHARACTER }),
        }
    }
}
