// Goes on from the manual's recipe, whose imports and `model` it uses.
import { streamText } from "ai";

const book = tool({
  description: "Book a room.",
  inputSchema: z.object({
    guest: z.uuidv4(),
    receipt: z.string(),
    price: z.number().positive(),
    photo: z.base64(),
    pet: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("cat"), lives: z.int().nullable() }),
      z.object({ kind: z.literal("dog") }),
    ]),
    serial: z.int(),
    contact: z.email().optional(),
  }),
  execute: ({ serial, pet }) => `Booked ${serial} for a ${pet.kind}.`,
});
const order = tool({
  description: "Order meals.",
  inputSchema: z.object({ meals: z.partialRecord(z.enum(["lunch", "dinner"]), z.int()) }),
  execute: ({ meals }) => `Ordered ${meals.dinner} dinners.`,
});

const [mode, ...questions] = process.argv.slice(1);
const messages = [];
for (const content of questions) {
  messages.push({ role: "user", content });
  const run = mode.includes("streamed") ? streamText : generateText;
  const result = await run({ model, tools: { book, order }, stopWhen: stepCountIs(5), messages });
  console.log(await result.text);
  messages.push(...(await result.response).messages);
}
