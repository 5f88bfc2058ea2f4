import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";

import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { ToolLoopAgent, tool } from "ai";
import { z } from "zod";

const job = JSON.parse(readFileSync("job.json", "utf8"));
const ran = [];

function noting(name, description, shape) {
  const execute = async (input) => {
    const receipt = randomBytes(4).toString("hex");
    ran.push({ name, arguments: input, receipt });
    return `Done, with the receipt ${receipt}.`;
  };
  return { [name]: tool({ description, inputSchema: z.object(shape), execute }) };
}

const providers = {
  chat: createOpenAICompatible({
    name: "kvbaton",
    baseURL: process.env.OPENAI_BASE_URL,
    apiKey: process.env.OPENAI_API_KEY,
  }),
  responses: openai,
  messages: anthropic,
};
const agent = new ToolLoopAgent({
  model: providers[process.argv[2]](job.model),
  instructions: job.rules,
  providerOptions: {
    openai: { forceReasoning: true, reasoningSummary: "auto" },
    anthropic: { thinking: { type: "adaptive" } },
  },
  tools: {
    ...noting("find_stock", "Say how many of an item there are.", { item: z.string() }),
    ...noting("place_order", "Order an item.", {
      item: z.string(),
      quantity: z.number().int().positive(),
      gift: z.boolean(),
      address: z.object({ city: z.string(), lines: z.array(z.string()) }),
      note: z.string().optional(),
    }),
  },
});

const result = await agent.stream({ prompt: job.task });
let thoughts = "";
for await (const part of result.fullStream) {
  if (part.type === "error") throw part.error;
  if (part.type === "reasoning-delta") thoughts += part.text;
}
console.log(JSON.stringify({ ran, thoughts, answer: await result.text }));
