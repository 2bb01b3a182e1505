//! One sender's client, on which the write, lookup and repair operations are implemented.

use super::client::DynamoDbClient;
use super::context::DynamoDbContext;

/// DynamoDB's limit for BatchWriteItem.
pub const MAX_WRITE_BATCH_SIZE: usize = 25;
/// DynamoDB's limit for BatchGetItem.
pub const MAX_READ_BATCH_SIZE: usize = 100;

pub struct DynamoDbSession<'a> {
    pub context: &'a DynamoDbContext,
    pub client: DynamoDbClient<'a>,
}

impl<'a> DynamoDbSession<'a> {
    pub fn new(context: &'a DynamoDbContext) -> Self {
        Self { context, client: context.client_config.create_client() }
    }
}
