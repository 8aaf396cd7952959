"""The built-in inputs of `calibration="auto"`. They were written for loadquant, to cover many kinds of text."""

# A language model continues the first words of each passage, and a text encoder reads them whole.
PASSAGES = (
    "The ferry left the harbour twenty minutes late, and by then the fog had swallowed the lighthouse. Marta found a "
    "seat by the window and unfolded her brother's letter once more. He had sold the orchard, he wrote, and he hoped "
    "that she would understand. She did not. When the steward came by with coffee, she asked how long the crossing "
    "would take, and he only shrugged and pointed at the grey water.",
    "def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:\n    merged = []\n    for start, "
    "end in sorted(intervals):\n        if merged and start <= merged[-1][1]:\n            merged[-1] = (merged[-1][0],"
    " max(merged[-1][1], end))\n        else:\n            merged.append((start, end))\n    return merged\n",
    "Photosynthesis is the process by which plants, algae and some bacteria turn light into chemical energy. In the "
    "first stage, chlorophyll absorbs photons and water is split, which releases oxygen. In the second, the enzyme "
    "RuBisCO fixes carbon dioxide from the air, and the cell builds sugars from it. The rate depends on temperature, "
    "on the intensity of the light and on the supply of nitrogen.",
    "A close-up photograph of an elderly fisherman mending an orange net on a wooden pier at sunrise. His hands are "
    "weathered, and he wears a dark blue wool sweater. Behind him, small boats float out of focus in golden mist, and "
    'a hand-painted sign reads "Fresh Catch". Soft side lighting, shallow depth of field, 85 mm lens, fine film grain.',
    "Question: A train travels 180 km in 2.5 hours, and then 90 km at 60 km/h. What is its average speed?\nAnswer: The "
    "second part takes 90 / 60 = 1.5 hours, so the whole trip takes 4 hours. The distance is 180 + 90 = 270 km. The "
    "average speed is therefore 270 / 4 = 67.5 km/h, which is less than the 72 km/h of the first part.",
    "The tenant shall keep the premises in good repair, and shall not sublet any part of them without the prior "
    "written consent of the landlord. Either party may terminate this agreement by giving sixty (60) days' notice. If "
    "any provision is held to be invalid, the remaining provisions shall continue in effect, except as described in "
    "Section 12(b).",
    "Le marché ouvre à sept heures, mais les meilleurs fromages sont déjà vendus avant huit heures. Ma grand-mère y "
    "allait chaque samedi avec un panier d'osier, et elle connaissait tous les marchands par leur prénom. Aujourd'hui, "
    "la place est entourée de cafés et les touristes y sont plus nombreux que les habitants.",
    "User: My laptop gets hot and the fan is loud even when I'm only browsing. What can I do?\nAssistant: Start by "
    "opening the task manager to see whether one program is using the processor. If nothing stands out, dust may be "
    "blocking the vents. Turn the laptop off, clean them with compressed air, and use it on a hard surface.\nUser: "
    "Thanks! It was a browser extension.",
    "Shares of regional banks fell 3.2% on Tuesday after the central bank left its main rate unchanged at 4.75% and "
    "signalled that cuts were unlikely before the autumn. Analysts had expected inflation to ease to 2.9% in March, "
    "but higher rents and insurance premiums kept it at 3.4%. The yield on ten-year government bonds rose to its "
    "highest level in five months.",
    "To make lentil soup, soften one chopped onion and two carrots in olive oil for about eight minutes. Add three "
    "cloves of garlic, a teaspoon of cumin and 250 g of red lentils, then pour in a litre of stock. Simmer for twenty "
    "minutes, stirring now and then. Blend half of it, season with salt and lemon juice, and serve with warm bread.",
    "SELECT c.name, COUNT(o.id) AS orders, SUM(o.total) AS revenue\nFROM customers c\nLEFT JOIN orders o ON "
    "o.customer_id = c.id\nWHERE o.created_at >= '2021-01-01'\nGROUP BY c.name\nHAVING SUM(o.total) > 1000\nORDER BY "
    'revenue DESC;\n\n{"status": "ok", "rows": 42, "elapsed_ms": 17.3, "next_page": null}',
    "By the end of the fifteenth century, printing presses were at work in more than two hundred European towns. Books "
    "that had taken a scribe months to copy could now be produced by the hundred, and their price fell accordingly. "
    "Historians still disagree about how quickly this changed everyday life, since most people could not read and "
    "news continued to travel by word of mouth.",
    "masterpiece, highly detailed, anime style, a girl with short silver hair and a red scarf standing on a rooftop at "
    "night, neon city below, rain, reflections, dramatic rim light, wide angle, vibrant colors, clean line art, "
    "fantasy castle in the distance, glowing lanterns, concept art, 4k wallpaper",
    "今天早上下了一场大雨。我们本来打算去山上看日出。后来只好留在家里喝茶聊天。爷爷讲起他年轻时在南方修铁路的故事。"
    "那时候没有手机。一封信要走半个月才能寄到家。",
    "Theorem. There are infinitely many prime numbers. Proof: suppose that $p_1, \\dots, p_n$ are all the primes, and "
    "let $N = p_1 p_2 \\cdots p_n + 1$. Since $N > 1$, it has a prime factor $q$. But dividing $N$ by any $p_i$ leaves "
    "the remainder 1, so $q$ is not in the list. This contradiction completes the proof.",
    "honestly i wasn't expecting much for the price but these headphones are great lol. battery lasts all week, bass "
    "is a bit heavy tho. only real complaint: the case feels super cheap and the app keeps asking me to sign in?? "
    "anyway 4/5, would buy again :)",
    "The patient is a 58-year-old man with type 2 diabetes who presented with three days of fever and a productive "
    "cough. On examination his temperature was 38.9 °C, and crackles were heard at the base of the right lung. A chest "
    "X-ray confirmed pneumonia. He was given antibiotics and fluids, and was discharged after four days.",
    "Die Stadt plant, bis zum Ende des Jahrzehnts alle Busse durch elektrische Fahrzeuge zu ersetzen. Kritiker halten "
    "den Zeitplan für zu ehrgeizig, weil noch Ladestationen fehlen. Según el ayuntamiento, el proyecto reducirá el "
    "ruido y mejorará la calidad del aire en los barrios del centro.",
    "## Installation\n\nDownload the archive for your platform and unpack it. Then run `./configure --prefix=/opt/app` "
    "and `make install`.\n\n- **Linux**: version 2.28 of the C library or later is required.\n- **Windows**: use the "
    "installer instead.\n\nIf the build fails, check that the compiler is on your `PATH`, and see the FAQ.",
    "Dear Ms. Okafor,\n\nThank you for meeting with us on Thursday. As we discussed, I have attached the revised "
    "schedule and the budget for the second quarter. Could you let me know by 14 May whether your team can review "
    "them? We would be glad to answer any questions.\n\nKind regards,\nThe project office",
    "What does it mean to keep a promise when circumstances have changed? One view holds that the obligation comes "
    "from the trust that the promise created, so it ends when nobody relies on it any longer. Another holds that a "
    "person who breaks her word whenever it is convenient has never really given it. Both views struggle with "
    "promises made to the dead.",
    "function debounce(callback, delay = 200) {\n  let timer = null;\n  return (...args) => {\n    clearTimeout(timer);"
    "\n    timer = setTimeout(() => callback(...args), delay);\n  };\n}\n\ninput.addEventListener('keyup', "
    "debounce((event) => search(event.target.value)));",
    "The camera glides low over a frozen lake as a herd of reindeer crosses from left to right, their breath visible "
    "in the cold air. It then tilts up to reveal green northern lights above snow-covered mountains. The motion is "
    "slow and smooth, and the scene has the look of a nature documentary.",
    "With two minutes left and the score level at 2-2, the visitors won a corner that nobody in the stadium thought "
    "they deserved. The goalkeeper came for it and missed, and a nineteen-year-old substitute headed in the first goal "
    'of her career. "We did not play well," the coach admitted afterwards, "but we never stopped running."',
    "A database index is a separate structure that lets a query find rows without reading the whole table. Most are "
    "B-trees, which keep their keys sorted and stay shallow even with billions of entries. Each index makes writes "
    "slower, however, because it must be updated too. It is usually best to measure before you add one.",
    "Вчера вечером мы долго гуляли по набережной и говорили об отпуске. 東京の朝は早く、"  # noqa: RUF001
    "駅はすでに人でいっぱいだった。 Amanhã vamos visitar o museu, se não chover, e depois almoçar perto do rio.",
    "Once upon a time, a small fox lived at the edge of a very large forest. Every night she looked at the moon and "
    'wondered who kept it lit. "I will go and ask," she said, and she packed an apple and her warmest socks. The owl '
    "laughed, the badger grumbled, but the little mouse asked if he could come too.",
    "Iceland lies on the boundary between two tectonic plates, which move apart by about two centimetres a year. The "
    "island has some thirty active volcanic systems, and glaciers cover a tenth of its area. Most of its 380,000 "
    "inhabitants live near the capital, where nearly every home is heated with hot water from underground.",
    "An oil painting of a crowded street market in the style of the impressionists, with thick brush strokes, striped "
    "awnings, baskets of lemons and a brown dog asleep under a cart. In the foreground a woman in a yellow dress is "
    "counting coins. The palette is warm, and the shadows are violet.",
    "Here are five ways to sleep better:\n1. Go to bed at the same time every night.\n2. Keep the room dark and cool."
    "\n3. Avoid coffee after lunch.\n4. Put your phone away an hour before bed.\n5. If you cannot fall asleep, get up "
    "and read for a while.\nIf the problem lasts for more than a month, talk to a doctor.",
    "We propose a method that reduces the cost of training by reusing intermediate results across similar examples. "
    "On three public benchmarks it matches the accuracy of the baseline (within 0.3 points) with 41% fewer operations. "
    "An ablation shows that most of the gain comes from the first two layers. We discuss limitations in Section 6.",
    "The committee met on Monday to discuss the new bridge, which is now eighteen months behind schedule. Residents "
    "complained about noise and closed roads, while the contractor blamed a shortage of steel. After three hours the "
    "members voted seven to two to order an independent review, whose findings are due in September.",
)

# The prompts for a diffusers pipeline. The last one is held back.
PROMPTS = (
    "A portrait photograph of a smiling woman with curly hair in a sunlit cafe, 50 mm lens, natural skin texture",
    "A wide mountain valley with a river and pine forests under storm clouds, oil painting",
    'A flat cartoon poster of a red robot holding a sign that says "Open", bold colors, white background',
    "A busy city street at night in the rain, neon lights, cars and people with umbrellas, cinematic",
    "A tabby cat asleep on a pile of old books next to a vase of tulips, soft morning light",
)
