//! Attributes that promise a protection. One is taken and shown only if the protection is there.

use serde_json::Value;

use super::{
    context::Context,
    queue::{Queue, name_in_arn},
};

impl Context<'_> {
    /// Why the attribute would claim a protection that this broker does not give, if it would.
    pub(super) fn false_claim(&self, name: &str, text: &str) -> Option<&'static str> {
        let asks_for_encryption = match name {
            "KmsMasterKeyId" => !text.is_empty(),
            "SqsManagedSseEnabled" => text.eq_ignore_ascii_case("true"),
            _ => false,
        };
        if self.request.is_open {
            None
        } else if asks_for_encryption && !self.sqs.is_disk_encrypted {
            Some(
                "popq does not encrypt messages; if the broker's disk does, say so with its setting disk_encrypted",
            )
        } else if name == "Policy"
            && serde_json::from_str(text).is_ok_and(|policy: Value| denies(&policy["Statement"]))
        {
            Some(
                "popq enforces no IAM policy, so a Deny would deny nothing; limit rights with `popq token create`",
            )
        } else {
            None
        }
    }
}

/// A policy has one statement, or a list of them.
fn denies(statements: &Value) -> bool {
    let is_deny = |statement: &Value| {
        statement["Effect"].as_str().is_some_and(|effect| effect.trim().eq_ignore_ascii_case("deny"))
    };
    statements.as_array().map_or_else(|| is_deny(statements), |list| list.iter().any(is_deny))
}

/// The queues that a `RedriveAllowPolicy` lets use its own as their dead-letter queue. `None` is all.
pub fn allowed_sources(text: &str) -> Result<Option<Vec<String>>, String> {
    let policy: Value = serde_json::from_str(text).unwrap_or_default();
    match policy["redrivePermission"].as_str() {
        Some("allowAll") => Ok(None),
        Some("denyAll") => Ok(Some(Vec::new())),
        Some("byQueue") => {
            let name = |arn: &Value| Some(name_in_arn(arn.as_str()?)?.to_owned());
            let names = policy["sourceQueueArns"].as_array().and_then(|arns| arns.iter().map(name).collect());
            names.map(Some).ok_or("with byQueue, sourceQueueArns must be a list of queues' ARNs".into())
        }
        _ => {
            Err("RedriveAllowPolicy must be JSON whose redrivePermission is allowAll, denyAll or byQueue"
                .into())
        }
    }
}

impl Queue {
    pub fn takes_dead_letters_of(&self, source: &str) -> bool {
        let allowed = self.attribute("RedriveAllowPolicy").and_then(|text| allowed_sources(text).ok()?);
        allowed.is_none_or(|names| names.iter().any(|name| name == source))
    }
}
