// Tries what a dashboard may not do on the test's own bus, and prints the refusals and everything that it heard.
import { readFileSync } from "node:fs";
import { nkeyAuthenticator, wsconnect } from "@nats-io/nats-core";
import { connect } from "@nats-io/transport-node";

const [url, seed, run, ...closed] = process.argv.slice(2);
const authenticator = nkeyAuthenticator(readFileSync(seed));
const client = await (url.startsWith("ws") ? wsconnect : connect)({ servers: url, authenticator });
const heard = [];
const refused = [];
const query = `spendbus.v1.query.run.${run}`;

client.subscribe("_INBOX.>", { callback: (_, message) => heard.push(message.string()) });
for (const subject of closed) {
  await client.request(subject, JSON.stringify({ last_by_subj: `spendbus.v1.state.${run}` })).catch((error) => {
    if (/permissions violation/i.test(error.message)) refused.push(subject);
  });
  client.publish(query, "", { reply: subject });
}
const listening = await client.subscribe("spendbus.v1.state.>").closed;
await client.request(query, "", { timeout: 5000 }); // Queries are answered in order, so the others have been.
console.log(JSON.stringify({ refused, heard, listening: String(listening) }));
await client.close();
