//! The Amazon SQS API. It translates, and holds no rules: a queue is a topic with its group
//! `default`, and SQS's ways are settings of those. `docs/sqs.md` is the manual.

mod attributes;
mod batch;
mod error;
mod input;
mod message;
mod moves;
mod policies;
mod protocol;
mod query;
mod queue;
mod queues;
mod receive;
mod send;
mod settle;
mod signature;
mod xml;

use std::sync::Arc;

use error::{Error, Kind};
use input::Input;
use popq_protocol::{quoted, wire::Refusal};
use protocol::Protocol;
use serde_json::Value;

use crate::{
    broker::{Broker, wall_ms},
    http::{self, Calls, Request, Response},
};

/// Of the names that its clients go by.
pub const CLIENT_PREFIX: &str = "sqs:";

pub struct Sqs {
    broker: Arc<Broker>,
    /// The setting `disk_encrypted`.
    is_disk_encrypted: bool,
    queues: queue::Cache,
    moves: moves::Running,
}

/// One request that is being answered.
struct Context<'a> {
    sqs: &'a Arc<Sqs>,
    calls: Calls,
    request: &'a Request,
    /// The one that the request was signed for. It only shows in ARNs.
    region: String,
}

/// Whether the request is for this API.
pub fn claims(request: &Request) -> bool {
    match &*request.method {
        "POST" => !request.path.starts_with("/api/") && request.path != "/metrics",
        "GET" => request.parameter("Action").is_some(),
        _ => false,
    }
}

pub fn refuse(request: &Request, refusal: Refusal) -> Response {
    Protocol::of(request).failure(request, &refusal.into())
}

impl Sqs {
    pub fn new(broker: Arc<Broker>, is_disk_encrypted: bool) -> Self {
        Self { broker, is_disk_encrypted, queues: Default::default(), moves: Default::default() }
    }

    pub async fn answer(self: &Arc<Self>, request: &Request) -> Response {
        let protocol = Protocol::of(request);
        let answering = async {
            let mut context = self.admit(request)?;
            let (action, input) = protocol.read(request)?;
            let output = context.act(&action, Input::new(&input)).await?;
            Ok(protocol.success(request, &action, &output, context.calls))
        };
        answering.await.unwrap_or_else(|error| protocol.failure(request, &error))
    }

    fn admit<'a>(self: &'a Arc<Self>, request: &'a Request) -> Result<Context<'a>, Error> {
        if http::is_from_a_browser(request) {
            return Err(Kind::AccessDenied.says("requests from browsers are refused"));
        }
        let (signed, tokens) = (signature::Signed::of(request), self.broker.access.tokens());
        let (token, region) = match signed {
            _ if request.is_open => (None, signed.map_or("us-east-1", |signed| signed.region)),
            Ok(signed) => (signed.verify(&self.broker.access, &tokens, request, wall_ms())?, signed.region),
            Err(error) => return Err(error),
        };
        // Some actions reach the engine only through the front end's own look-ups.
        token
            .iter()
            .try_for_each(|token| tokens.check(token))
            .map_err(|refusal| Kind::NotNow.says(refusal.message))?;
        let name = token.as_ref().map_or(crate::engine::FIRST_TOKEN, |token| &token.name);
        let client = format!("{CLIENT_PREFIX}{name}@{}", request.peer);
        let calls =
            Calls::new(&self.broker, self.broker.request_session(token, None, &client), request.first_id());
        Ok(Context { sqs: self, calls, request, region: region.to_owned() })
    }

    /// For looking up what a caller needs to know, whatever its rights.
    fn own_calls(&self) -> Calls {
        Calls::new(&self.broker, self.broker.own_session(CLIENT_PREFIX), rand::random())
    }
}

impl Context<'_> {
    async fn act(&mut self, action: &str, input: Input<'_>) -> Result<Value, Error> {
        match action {
            "SendMessage" => self.send_message(input).await,
            "SendMessageBatch" => self.send_message_batch(input).await,
            "ReceiveMessage" => self.receive_message(input).await,
            "DeleteMessage" => self.delete_message(input).await,
            "DeleteMessageBatch" => self.delete_message_batch(input).await,
            "ChangeMessageVisibility" => self.change_visibility(input).await,
            "ChangeMessageVisibilityBatch" => self.change_visibility_batch(input).await,
            "CreateQueue" => self.create_queue(input).await,
            "DeleteQueue" => self.delete_queue(input).await,
            "PurgeQueue" => self.purge_queue(input).await,
            "GetQueueUrl" => self.get_queue_url(input).await,
            "ListQueues" => self.list_queues(input).await,
            "ListDeadLetterSourceQueues" => self.list_dead_letter_source_queues(input).await,
            "GetQueueAttributes" => self.get_queue_attributes(input).await,
            "SetQueueAttributes" => self.set_queue_attributes(input).await,
            "TagQueue" => self.tag_queue(input).await,
            "UntagQueue" => self.untag_queue(input).await,
            "ListQueueTags" => self.list_queue_tags(input).await,
            "StartMessageMoveTask" => self.start_move_task(input).await,
            "CancelMessageMoveTask" => self.cancel_move_task(input).await,
            "ListMessageMoveTasks" => self.list_move_tasks(input).await,
            "AddPermission" | "RemovePermission" => Err(Kind::UnsupportedOperation
                .says("popq has no IAM policies; give rights with `popq token create`")),
            _ => Err(Kind::InvalidAction.says(format!("there is no action {}", quoted(action)))),
        }
    }
}
