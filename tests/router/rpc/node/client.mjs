// Calls Hotstage through code that buf generated from inference.proto, and prints what it got.
import { Code, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { Inference } from "./inference_pb.js";

const [baseUrl, key] = process.argv.slice(2);
const client = createClient(Inference, createGrpcTransport({ baseUrl }));
const options = { headers: { authorization: `Bearer ${key}` }, timeoutMs: 60_000 };
const request = { messages: [{ role: "user", content: "Hello" }], maxTokens: 20, seed: 3n };

let streamed = "";
for await (const response of client.generateStream(request, options)) {
  streamed += response.choices[0]?.text ?? "";
}
const whole = (await client.generate(request, options)).choices[0].text;
const withoutKey = await client.generate(request).catch((error) => Code[error.code]);
console.log(JSON.stringify({ streamed, whole, withoutKey }));
