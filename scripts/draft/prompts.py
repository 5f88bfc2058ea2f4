"""What the model is asked, where no file of prompts is given: every template with every topic."""

import random

_TEMPLATES = """\
Explain {} to a beginner.
What should I know about {}?
Write a short story about {}.
Give me five facts about {}.
Why do people care about {}?
Write a poem about {}.
What is the history of {}?
How can I learn more about {}?
Summarize the main ideas of {} in a paragraph.
What are the advantages and disadvantages of {}?
Write an email to a friend about {}.
I have to give a talk on {}. Where do I start?
What are common mistakes people make with {}?
Compare {} with {other}.
Describe {} in detail.
Make a step-by-step plan for getting started with {}.
How has {} changed over the years?
Write a blog post about {}.
Can you help me understand {}?
What would a child find interesting about {}?
Write a Python function that has to do with {}.
How are {} and {other} related?
Give me some tips on {}.
Write a dialogue between two people who discuss {}.
What is the future of {}?
Draft a product description for something related to {}.
I keep hearing about {}. Is it important?
List some questions that I could ask an expert on {}.
Tell me about {}.
What problems does {} cause, and how can they be solved?"""
_TOPICS = """\
volcanoes, chess, the Roman Empire, machine learning, gardening, jazz, climate change, yoga, the stock market, \
black holes, coffee, democracy, photography, recycling, the human heart, electric cars, Shakespeare, databases, \
camping, vaccines, ancient Egypt, marathon running, social media, honeybees, algebra, Italian cooking, the moon, \
public speaking, earthquakes, video games, meditation, the Renaissance, solar power, dogs, encryption, \
job interviews, the ocean, painting, inflation, DNA, football, time management, rainforests, the internet, \
Buddhism, guitar playing, sleep, architecture, dinosaurs, remote work, probability, fashion, the Cold War, \
robots, nutrition, trains, friendship, sorting algorithms, deserts, film making, taxes, bacteria, parenting, \
Japan, electricity, journalism, swimming, evolution, marketing, libraries, weather forecasts, philosophy, \
smartphones, farming, the piano, stress, space travel, customer service, birds, geometry, wine, \
the French Revolution, web design, hiking, memory, insurance, whales, teamwork, chemistry, mythology, \
bicycles, education, antibiotics, New York, operating systems, dancing, rivers, leadership, tea, gravity, \
home repair, grammar, horses, entrepreneurship, mountains, statistics, holidays, plastic, the brain, museums"""


def prompts(count: int, seed: int = 0) -> list[str]:
    rng, topics = random.Random(seed), _TOPICS.split(", ")
    every = [
        template.format(topic, other=rng.choice(topics))
        for template in _TEMPLATES.splitlines()
        for topic in topics
    ]
    return rng.sample(every, min(count, len(every)))
